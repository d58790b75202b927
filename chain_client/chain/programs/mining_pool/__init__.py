"""The mining pool program, which takes deposits and shares out rewards."""
