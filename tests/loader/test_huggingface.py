"""Hugging Face's models and Trainer in this process. tests/test_examples.py runs them on two."""

import numpy as np
import pytest

from loader import ConfigError, Dataset, Field, Loader, Packed, StateError

transformers = pytest.importorskip("transformers")

import torch  # noqa: E402

from loader import DataLoader  # noqa: E402
from loader.huggingface import Trainer, TrainerMixin  # noqa: E402
from tests.tiny_models import arguments, classifier, documents, language_model  # noqa: E402

DOCUMENTS = documents(21)


def tokens(**options):
    table = {"tokens": [np.array(each, np.uint16) for each in DOCUMENTS], "id": np.arange(21)}
    return Dataset.from_arrays(table, fields={"tokens": Field(**options), "id": "id"})


def alone(model, ids):
    ids = torch.tensor([ids])
    output = model(input_ids=ids, labels=ids)
    return output.logits[0], output.loss.nan_to_num() * (ids.numel() - 1)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("method", ["best_fit", "concat"])
def test_a_packed_batchs_logits_and_loss_are_those_of_its_documents_alone(kind, attention, method):
    model = language_model(kind, attention).eval()
    for batch in Loader(tokens(), 3, batching=Packed("tokens", 24, method=method), workers=0):
        output, losses, count = model(**batch.for_transformers()), 0, 0
        for row, slot in np.argwhere((batch.index >= 0) & batch.mask[:, None]):
            places = batch.segment_ids[row] == slot + 1
            logits, loss = alone(model, batch["tokens"][row, places].tolist())
            torch.testing.assert_close(output.logits[row, places], logits)
            losses, count = losses + loss, count + places.sum() - 1
        torch.testing.assert_close(output.loss, losses / count)
    assert batch.pad
    crossing = model(input_ids=torch.tensor(batch["tokens"]).long()).logits
    assert not torch.allclose(crossing, output.logits, atol=1e-4)


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_padded_batch_has_its_padding_and_filler_masked(side):
    model = language_model("llama").eval()
    *_, batch = Loader(tokens(pad_side=side), 8, workers=0)
    inputs = batch.for_transformers()
    assert inputs["attention_mask"].sum(1).tolist() == batch.lengths["tokens"].tolist()
    assert (inputs["labels"][5:] == -100).all() and inputs["input_ids"].dtype == torch.int64
    expected = sum(alone(model, ids)[1] for ids in DOCUMENTS[16:]) / sum(
        len(ids) - 1 for ids in DOCUMENTS[16:]
    )
    torch.testing.assert_close(model(**inputs).loss, expected)


def test_labels_of_ones_own_are_kept_and_what_is_not_an_array_is_left_out():
    table = {"input_ids": [[5, 6, 7], [8]], "labels": [[-100, 6], [1, 2, 3]], "text": ["a", "b"]}
    (batch,) = Loader(Dataset.from_arrays(table), 3, workers=0, output="torch")
    assert {name: value.tolist() for name, value in batch.for_transformers().items()} == {
        "input_ids": [[5, 6, 7], [8, 0, 0], [5, 6, 7]],
        "attention_mask": [[1, 1, 1], [1, 0, 0], [1, 1, 1]],
        "labels": [[-100, 6, -100], [1, 2, 3], [-100] * 3],
    }
    (batch,) = Loader(
        Dataset.from_arrays({"pixel_values": np.ones((1, 3, 2, 2)), "label": [4]}), 2, workers=0
    )
    assert batch.for_transformers().keys() == {"pixel_values", "labels"}
    assert batch.for_transformers()["labels"].tolist() == [4, -100]
    (batch,) = Loader(Dataset.from_arrays({"a": [[1], [1, 2]], "b": [[1], [1, 2]]}), 2, workers=0)
    with pytest.raises(ConfigError, match="Call it 'input_ids'"):
        batch.for_transformers()


class Recording(TrainerMixin, transformers.Trainer):
    """Notes the first token of each document that it trains on, which is the document's number."""

    def training_step(self, model, inputs, *rest):
        starts = (
            inputs["position_ids"] == 0
            if "position_ids" in inputs
            else torch.arange(inputs["labels"].shape[1]) == 0
        )
        is_real = (inputs["labels"] != -100).roll(-1, 1)
        self.seen.append(inputs["input_ids"][starts & is_real].tolist())
        return super().training_step(model, inputs, *rest)


def trained(folder, loader, resume=None, **options):
    trainer = Recording(
        language_model("llama"), arguments(folder, save_steps=1, **options), train_dataset=loader
    )
    trainer.seen = []
    trainer.train(resume)
    return trainer


def padding(items):
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, items)), True, -100)
    return {"input_ids": ids.clamp(0), "labels": ids}


LOADERS = {
    "padded": lambda size=4: Loader(tokens(), size, shuffle=True, workers=0),
    "packed": lambda size=2: Loader(
        tokens(), size, shuffle=True, batching=Packed("tokens", 14, window=4), workers=0
    ),
    "drop-in": lambda size=4: DataLoader(DOCUMENTS, size, shuffle=True, collate_fn=padding),
}


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("accumulated", [1, 4])
def test_it_trains_on_each_record_once_an_epoch_and_resumes_to_the_same_weights(tmp_path, name, accumulated):
    options = {"num_train_epochs": 3, "gradient_accumulation_steps": accumulated}
    whole = trained(tmp_path / "whole", LOADERS[name](), **options)
    assert np.bincount([n for step in whole.seen for n in step]).tolist() == [3] * 21
    assert whole.state.global_step == whole.state.max_steps
    for step in (1, 2, whole.state.max_steps - 1):
        resumed = trained(
            tmp_path / "again", LOADERS[name](), str(tmp_path / f"whole/checkpoint-{step}"), **options
        )
        assert (
            resumed.seen == whole.seen[-len(resumed.seen) :] and len(resumed.seen) <= len(whole.seen) - step
        )
        torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())


@pytest.mark.parametrize("size", [1, 7])
def test_at_another_batch_size_it_goes_on_to_the_end_of_the_last_epoch(tmp_path, size):
    first = trained(tmp_path, LOADERS["padded"](), max_steps=4)
    second = trained(tmp_path, LOADERS["padded"](size), True, num_train_epochs=2)
    assert np.bincount([n for step in first.seen + second.seen for n in step]).tolist() == [2] * 21


def test_another_trainers_checkpoint_is_explained_and_other_datasets_still_work(tmp_path):
    usual = {"train_dataset": DOCUMENTS, "data_collator": padding}
    Trainer(language_model("llama"), arguments(tmp_path, max_steps=1, save_steps=1), **usual).train()
    with pytest.raises(StateError, match="ignore_data_skip"):
        trained(tmp_path, LOADERS["padded"](), True, max_steps=3)
    assert len(trained(tmp_path, LOADERS["padded"](), True, max_steps=3, ignore_data_skip=True).seen) == 2


@pytest.mark.parametrize("labels", [np.arange(21) % 3, np.arange(21, dtype=np.float32)])
def test_evaluation_sees_each_record_once(tmp_path, labels):
    model = classifier(3 if labels.dtype.kind == "i" else 1).eval()
    data = Dataset.from_arrays({"input_ids": DOCUMENTS, "label": labels, "unused": labels})
    loader = Loader(data, 16, workers=0)
    trainer = Trainer(
        model,
        arguments(tmp_path),
        eval_dataset={"named": loader},
        compute_metrics=lambda found: {"labels": found.label_ids.tolist()},
    )
    singly = [
        model(torch.tensor([ids]), labels=torch.tensor([label]))
        for ids, label in zip(DOCUMENTS, labels, strict=True)
    ]
    for metrics in (trainer.evaluate(), trainer.evaluate()):
        assert metrics["eval_named_labels"] == labels.tolist()
        assert metrics["eval_named_loss"] == pytest.approx(
            np.mean([each.loss.item() for each in singly]), 1e-4
        )
    logits = torch.cat([each.logits for each in singly]).detach()
    np.testing.assert_allclose(trainer.predict(loader).predictions, logits, atol=1e-5)


def test_tokens_are_the_labels_only_of_a_model_that_predicts_them(tmp_path):
    found = Trainer(classifier(3), arguments(tmp_path)).predict(Loader(tokens(), 4, workers=0))
    assert found.predictions.shape == (21, 3) and found.label_ids is None


def test_a_collator_that_would_go_unused_is_refused(tmp_path):
    trainer = Trainer(language_model("llama"), arguments(tmp_path), padding, LOADERS["padded"]())
    with pytest.raises(ConfigError, match="give data_collator to it"):
        trainer.train()
