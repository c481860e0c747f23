import shutil

import pytest
import yaml

from loader import ConfigError, Field, Loader
from tests.helpers import ROOT, python_command, run
from tests.kinds import WRITERS
from tests.writers import example, write_tfrecord

CONFIG = """\
dataset:
  files: data/*.tfrecord
  fields:
    no:
    1e3: {source: no, dtype: float32, default: -1}
    text: {dtype: str, default: 007}
batch_size: 2
shuffle: false
"""


@pytest.fixture
def load(tmp_path):
    folder = tmp_path / "my [1] project"
    (folder / "data").mkdir(parents=True)
    write_tfrecord(folder / "data" / "0.tfrecord", [example(no=[i]) for i in range(4)])

    def load_text(text, **overrides):
        (folder / "config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Loader.from_config(folder / "config.yaml", workers=0, **overrides)

    return load_text


@pytest.mark.parametrize(
    "text",
    [
        CONFIG,
        CONFIG.replace("\n", "  \r\n\r\n").encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        CONFIG.replace("batch_size: 2", "<<: {batch_size: '2'}").replace("false", "No").replace("-1", "'-1'"),
    ],
)
def test_a_config_reads_the_same_however_it_was_saved_and_text_stays_text(load, text):
    batch = next(iter(load(text)))
    assert (batch["no"].tolist(), batch["1e3"].tolist(), batch["text"]) == ([0, 1], [0.0, 1.0], ["007"] * 2)


def test_overrides_replace_or_supply_values(load):
    assert load(CONFIG, batch_size=3).batch_size == 3
    assert load(CONFIG.replace("batch_size: 2", ""), batch_size=3).batch_size == 3
    with pytest.raises(ConfigError, match=r"^batch_size is 0"):
        load(CONFIG, batch_size=0)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("shuffle:", "shufle:", "line 8: there is no key 'shufle' here. Did you mean 'shuffle'"),
        ("files:", "file:", "line 2: .* Did you mean 'files'"),
        ("dtype: float32", "dtype: flot32", "line 5: A Field's dtype is 'flot32'"),
        ("batch_size: 2", "batch_size: two", "line 7: batch_size is 'two'"),
        ("batch_size: 2", "batch_size: 0", "line 7: batch_size is 0"),
        ("batch_size: 2", "", "has no 'batch_size'"),
        ("shuffle: false", "last_batch: drop", "line 8: last_batch is 'drop'"),
        ("shuffle: false", "batch_size: 3", "line 8: 'batch_size' is given twice"),
        ("  files", "\tfiles", "line 2: is not valid YAML"),
        ("  fields:", "  fields:\N{NO-BREAK SPACE}", "no-break spaces"),
        ("data/*", "*", "line 2: .* in quotes"),
        (CONFIG, "", "must have `key: value` lines"),
        (CONFIG, "a: &a [*a]", "nested too deeply"),
        (CONFIG, "[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_reported_with_its_line(load, old, new, message):
    with pytest.raises(ConfigError, match=f"config.yaml.*{message}"):
        load(CONFIG.replace(old, new))


def listing(count):
    """A config of this many values."""
    return "batch_size: 2\ndataset:\n  files:\n" + "".join(
        f"  - data/{i}.tfrecord\n" for i in range(count - 4)
    )


def test_too_many_values_are_refused_before_they_are_composed_and_a_glob_lists_them(load, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(yaml, "compose")
        with pytest.raises(
            ConfigError, match=r"config\.yaml: has over 200,000 values.* glob or a brace range"
        ):
            load(listing(200_001))
    for pattern in ("data/*.tfrecord", "data/{0..0}.tfrecord"):
        assert len(load(f"batch_size: 2\ndataset:\n  files: {pattern}")) == 2


@pytest.mark.parametrize("has_libyaml", [True, False])
def test_a_config_may_have_just_as_many_values_as_the_limit(load, monkeypatch, has_libyaml):
    if not has_libyaml:
        monkeypatch.delattr(yaml, "CBaseLoader", raising=False)
    monkeypatch.setattr("loader.config.yaml_text._MOST_VALUES", 14)
    assert len(load(CONFIG)) == 2
    monkeypatch.delattr(yaml, "compose")
    with pytest.raises(ConfigError, match="has over"):
        load(CONFIG + "seed: 1")


def test_huge_configs_are_refused_within_a_cap_on_memory_and_cpu_time(tmp_path):
    laughs = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 35))
    texts = ["[" + "0," * 8_000_000 + "0]", laughs, "[" * 16_000_000]
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.yaml").write_text(text)
    script = """
        import resource, sys, psutil
        from loader import ConfigError, Loader

        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        for path in sys.argv[1:]:
            try:
                Loader.from_config(path)
            except ConfigError as error:
                print(error)
    """
    flat, aliased, deep = run(python_command(script, *sorted(tmp_path.glob("*.yaml")))).splitlines()
    assert "over 200,000 values" in flat and "over 200,000 values" in aliased and "over 40 levels" in deep


def test_a_missing_config_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.yaml: can't be read"):
        Loader.from_config(tmp_path / "absent.yaml")


def test_the_example_configs_work(tmp_path):
    folder = shutil.copytree(ROOT / "configs", tmp_path / "configs")
    (folder / "data").mkdir()
    write_tfrecord(folder / "data/images-0.tfrecord", [example(image=[bytes(3072)], **{"class": [1]})] * 300)
    for number in range(4):
        write_tfrecord(folder / f"data/tokens-{number}.tfrecord", [example(tokens=[5] * number)])

    assert next(iter(Loader.from_config(folder / "images.yaml", workers=0)))["image"].shape == (
        256,
        32,
        32,
        3,
    )
    write_tfrecord(folder / "data/web-0.tfrecord", [example(tokens=[1] * n) for n in (5, 3000, 7)])
    (folder / "data/code-0.parquet").write_bytes(WRITERS["parquet"](range(1, 5)))
    (packed,) = Loader.from_config(folder / "packed-mix.yaml", workers=0, last_batch="pad", shuffle=False)
    assert (packed["tokens"].shape, packed.global_tokens) == ((8, 2048), 5 + 2048 + 7 + 7)
    tokens = Loader.from_config(folder / "tokens.yaml", workers=0)
    assert next(iter(tokens))["tokens"][1].tolist() == [5, -1, -1]
    assert tokens.dataset.schema["weight"] == Field("weight", dtype="float32", shape=(), default=1.0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dataset: {files: x}\nbatching: {Bucket: id}", "line 3.*Did you mean 'Buckets'"),
        ("dataset: {files: x}\nbatching: {Packed: {field: id}}", "line 3.*has no 'length'"),
        ("dataset: {concat: {files: x}}", "line 2.*list of datasets"),
        ("dataset:\n  mix:\n    datasets: [{files: x}]\n    weights: [-1]", "line 5.*0 or more"),
    ],
)
def test_mistakes_in_batching_and_mixes_are_placed(tmp_path, text, message):
    write_tfrecord(tmp_path / "x", [example(id=[1])])
    (tmp_path / "config.yaml").write_text(f"batch_size: 1\n{text}\n")
    with pytest.raises(ConfigError, match=message):
        Loader.from_config(tmp_path / "config.yaml")
