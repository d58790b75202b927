import os

from chain_client.observe.terminal.capture import captured


def test_every_line_arrives_even_if_a_child_keeps_the_pipe_open(tmp_path):
    lines = []
    with (tmp_path / "output").open("wb", buffering=0) as output:
        with captured([output.fileno()], lines.append):
            inherited = os.dup(output.fileno())
            output.write("é".encode() * 2500 + b"\nunfinished")
        os.close(inherited)
        output.write(b"afterwards")
    assert lines == ["é" * 2000, "é" * 500, "unfinished"]
    assert (tmp_path / "output").read_bytes() == b"afterwards"
