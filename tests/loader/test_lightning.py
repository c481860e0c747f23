"""Lightning's own loops in this process. tests/test_examples.py runs it on two."""

import itertools
import warnings
from collections import Counter

import pytest

from loader import Batch, Loader

lightning = pytest.importorskip("lightning")
torch = pytest.importorskip("torch")

from loader import DataLoader  # noqa: E402

pytestmark = pytest.mark.filterwarnings(  # Lightning's remarks on our toy set-up
    "ignore:.*(`num_workers`|`val_dataloader`|LeafSpec|callbacks used to create|Checkpoint directory)"
)


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.steps, self.passes, self.batches = [], [], []

    def training_step(self, batch):
        self.steps.append((self.current_epoch, batch.index[batch.mask].tolist()))
        self.batches.append(batch)
        self.log("rows", 1.0, on_epoch=True, batch_size=len(batch.index))
        return self.weight.sum()

    def on_validation_epoch_start(self):
        self.passes.append([])

    def validation_step(self, batch):
        self.passes[-1] += batch.index[batch.mask].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Data(lightning.LightningDataModule):
    def __init__(self, train, validation):
        super().__init__()
        self.train_dataloader, self.val_dataloader = lambda: train, lambda: validation
        self.state_dict, self.load_state_dict = train.state_dict, train.load_state_dict


def trainer_for(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        accelerator="cpu", enable_checkpointing="callbacks" in options, **quiet, **options
    )


def fit(*data, resume=None, **options):
    trainer, model = trainer_for(**options), Recorder()
    trainer.fit(model, *data, ckpt_path=resume)
    return model


def loader_of(data, last_batch="pad", batch_size=3):
    return Loader(data, batch_size, shuffle=True, last_batch=last_batch, output="torch", workers=0)


def plain_steps(loader, epochs):
    return [(batch.epoch, batch.index[batch.mask].tolist()) for _ in range(epochs) for batch in loader]


def saving_everywhere(folder):
    keep = {"save_top_k": -1, "dirpath": folder}
    checkpoint = lightning.pytorch.callbacks.ModelCheckpoint
    return [
        checkpoint(filename="step-{step}", every_n_train_steps=1, **keep),
        checkpoint(filename="end-{step}", save_on_train_epoch_end=True, **keep),
    ]


def step_of(checkpoint):
    return int(checkpoint.stem.partition("=")[2])


@pytest.mark.parametrize("validation_rows", [3, 10])
def test_probes_and_the_sanity_check_cost_no_records(numbered, validation_rows):
    data = numbered(10)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "next")
        model = fit(loader_of(data), loader_of(data, batch_size=validation_rows), max_epochs=3)
    assert model.steps == plain_steps(loader_of(data), 3)
    assert [sorted(ids) for ids in model.passes[1:]] == [list(range(10))] * 3


@pytest.mark.parametrize(("records", "steps"), [(10, [3, 3, 4]), (5, [1, 2, 2])])
@pytest.mark.filterwarnings("error:Under roll_over", "error:This loader was told")
def test_reloading_each_epoch_gives_roll_over_all_its_steps(numbered, records, steps):
    data = numbered(records)
    model = fit(
        loader_of(data, "roll_over"), loader_of(data), max_epochs=3, reload_dataloaders_every_n_epochs=1
    )
    assert list(Counter(epoch for epoch, _ in model.steps).values()) == steps
    assert Counter(i for _, ids in model.steps for i in ids) == dict.fromkeys(range(records), 3)
    assert len(model.passes) == 1 + 3


def test_with_a_fixed_length_the_steps_left_out_roll_over_and_it_says_so(numbered):
    with pytest.warns(UserWarning, match="epoch 2 has 4 steps, but len.. last gave 3.*reload_dataloaders"):
        model = fit(loader_of(numbered(10), "roll_over"), max_epochs=15)
    unbroken = plain_steps(loader_of(numbered(10), "roll_over"), 15)
    assert [ids for _, ids in model.steps] == [ids for _, ids in unbroken[:45]]


@pytest.mark.parametrize("last_batch", ["pad", "roll_over"])
def test_resuming_from_any_checkpoint_continues_the_order(numbered, tmp_path, last_batch):
    def data():
        loaders = loader_of(numbered(10), last_batch), loader_of(numbered(10))
        return [Data(*loaders)] if last_batch == "roll_over" else loaders

    options = {"max_epochs": 4, "reload_dataloaders_every_n_epochs": int(last_batch == "roll_over")}
    whole = fit(*data(), callbacks=saving_everywhere(tmp_path), **options).steps
    assert whole == plain_steps(loader_of(numbered(10), last_batch), 4)
    checkpoints = sorted(tmp_path.iterdir())
    assert len(checkpoints) == len(whole) + 4
    for path in checkpoints:
        rest = whole[step_of(path) :]
        if (last_batch, path.stem) != ("roll_over", "step-step=6"):
            assert fit(*data(), resume=path, **options).steps == rest, path.name
            continue
        # From an epoch's last batch, Lightning counts that epoch's steps against a longer next one.
        with pytest.warns(UserWarning, match="epoch 2 was stopped with 3 of its steps left"):
            resumed = fit(*data(), resume=path, **options).steps
        assert [ids for _, ids in resumed] == [ids for _, ids in rest[:5]]


def test_resuming_roll_over_with_no_state_assumes_whole_epochs_and_says_so(numbered, tmp_path):
    options = {"max_epochs": 4, "reload_dataloaders_every_n_epochs": 1}
    whole = fit(loader_of(numbered(10), "roll_over"), callbacks=saving_everywhere(tmp_path), **options).steps
    with pytest.warns(UserWarning, match="no saved state to say which records were rolled over"):
        model = fit(loader_of(numbered(10), "roll_over"), resume=tmp_path / "end-step=3.ckpt", **options)
    assert model.steps == whole[3:]


def test_a_batch_rebuilt_in_bf16_keeps_all_its_parts(mixed):
    loader = Loader(mixed, 1000, output="torch", workers=0)
    rebuilt = fit(loader, max_epochs=1, precision="bf16-true").batches[-1]
    original = list(Loader(mixed, 1000, output="torch", workers=0))[-1]
    assert isinstance(rebuilt, Batch) and rebuilt["weight"].dtype == torch.bfloat16
    assert (rebuilt.pad, rebuilt.global_count, rebuilt.step, rebuilt["name"]) == (
        892,
        108,
        1,
        original["name"],
    )
    for part in (
        lambda b: b["tokens"],
        lambda b: b.mask,
        lambda b: b.lengths["tokens"],
        lambda b: b.valid["weight"],
    ):
        assert torch.equal(part(rebuilt), part(original))


class Items(Recorder):
    def training_step(self, batch):
        self.steps.append((self.current_epoch, batch.tolist()))
        return self.weight.sum()

    def validation_step(self, batch):
        self.passes[-1] += batch.tolist()

    def predict_step(self, batch):
        return batch.tolist()


@pytest.mark.parametrize("sampler", [None, torch.utils.data.RandomSampler(range(10), True)])
def test_a_data_loader_trains_validates_resumes_and_predicts(tmp_path, sampler):
    def run(resume=None, **options):
        train, validation = DataLoader(range(10), 3, not sampler, sampler), DataLoader(range(7), 3)
        trainer, model = trainer_for(max_epochs=3, **options), Items()
        trainer.fit(model, train, validation, ckpt_path=resume)
        assert trainer.predict(model, validation) == [[0, 1, 2], [3, 4, 5], [6]]
        return model

    whole, plain = run(callbacks=saving_everywhere(tmp_path)), DataLoader(range(10), 3, not sampler, sampler)
    assert whole.steps == [(epoch, batch.tolist()) for epoch in range(3) for batch in plain]
    assert whole.passes[1:] == [list(range(7))] * 3
    for checkpoint in tmp_path.glob("*.ckpt"):
        assert run(checkpoint).steps == whole.steps[step_of(checkpoint) :], checkpoint.name


@pytest.mark.parametrize("taken", [2, 4])
def test_fabric_counts_its_loops_from_a_restored_epoch(taken):
    whole, saved, resumed = (DataLoader(range(10), 3, shuffle=True) for _ in range(3))
    expected = [batch.tolist() for _ in range(5) for batch in whole]
    list(itertools.islice(saved.forever(), 8 + taken))
    resumed.load_state_dict(saved.state_dict())
    wrapped = lightning.Fabric(accelerator="cpu").setup_dataloaders(resumed)
    assert [batch.tolist() for _ in range(resumed.epoch, 5) for batch in wrapped] == expected[8 + taken :]
