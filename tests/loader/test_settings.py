import inspect

import numpy as np
import pytest

from loader import ConfigError, Dataset, Field, Loader


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shufle": True}, "Loader has no option 'shufle'. Did you mean 'shuffle'"),
        ({"num_workers": 2}, "Did you mean 'workers'"),
        ({"last_batch": "rollover"}, "Did you mean 'roll_over'"),
        ({"output": "pandas"}, "'numpy'.*'arrow'"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"batch_size": 2.0}, "batch_size is 2.0"),
        ({"batch_size": True}, "batch_size is True"),
        ({"workers": -1}, "workers is -1"),
        ({"shuffle": "no"}, "True or False"),
        ({"seed": None}, "same on all ranks"),
        ({"prefetch": "lots"}, "512MiB"),
        ({"timeout": 0}, "seconds above 0"),
        ({"dataset": "files-*"}, r"Dataset\(files\)"),
    ],
)
def test_a_wrong_option_is_explained(numbered, options, message):
    with pytest.raises(ConfigError, match=message):
        Loader(**{"dataset": numbered(1), "batch_size": 4} | options)


def test_misspelt_options_of_datasets_and_fields_are_explained():
    with pytest.raises(ConfigError, match="Did you mean 'fields'"):
        Dataset("anything", feilds=["x"])
    with pytest.raises(ConfigError, match="Did you mean 'dtype'"):
        Field(type="uint8")


def test_a_batch_that_cannot_fit_in_memory_is_refused_before_it_is_allocated(numbered):
    with pytest.raises(ConfigError, match=r"needs about [\d,]+ bytes"):
        next(iter(Loader(numbered(10), 10**13, workers=0)))


def test_signatures_show_the_real_options():
    assert list(inspect.signature(Dataset).parameters) == [
        "files",
        "fields",
        "format",
        "filesystem",
        "message",
        "descriptors",
        "on_bad_file",
        "default",
        "separator",
        "header",
        "encoding",
    ]


def test_numpy_integers_are_accepted_and_saved_as_plain_ones(numbered):
    loader = Loader(numbered(10), np.int32(4), seed=np.uint64(3), workers=0)
    loader.set_epoch(np.int64(2))
    next(iter(loader))
    assert {type(value) for value in loader.state_dict().values()} == {int, bool, str, type(None)}
