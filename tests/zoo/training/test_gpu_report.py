"""The GPU report's check of training, on the CPU, so that it still runs when a GPU is at hand."""

from benchmarks.speed.gpu import training


def test_the_check_of_training_runs(capsys):
    assert not training.main("cpu", width=0.05)
    assert "A step of 128 images" in capsys.readouterr().out
