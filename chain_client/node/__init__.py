"""The running client. Start reading at `main`, then `node`, `epoch_loop` and `epoch_runner`."""
