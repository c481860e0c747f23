"""Trains a small speech recogniser with CTC on a NeMo manifest, in batches of similar duration.

python examples/speech.py manifest.json
"""

import argparse

import torch
from torch import nn

from loader import Audio, Buckets, Dataset, Field, File, Loader

WINDOW, HOP = 400, 320  # samples, at 16,000 a second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest")
    parser.add_argument("--epochs", type=int, default=1)
    options = parser.parse_args()

    # The targets are the text's UTF-8 bytes, and the zero byte is CTC's blank.
    fields = {"audio_filepath": Field(), "duration": Field(), "text": Field(dtype="uint8", shape=(None,))}
    data = Dataset(options.manifest, fields=fields).decode(
        audio=Audio(File("audio_filepath"), sample_rate=16_000)
    )
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv1d(WINDOW // 2 + 1, 128, 9, padding=4), nn.ReLU(), nn.Conv1d(128, 256, 1))
    optimiser = torch.optim.Adam(network.parameters(), 3e-3)

    batching = Buckets("audio", length="duration")
    with Loader(data, 16, shuffle=True, batching=batching, output="torch") as loader:
        for epoch in range(options.epochs):
            losses = []
            for batch in loader:
                spectra = torch.stft(
                    batch["audio"], WINDOW, HOP, window=torch.hann_window(WINDOW), return_complex=True
                )
                scores = network(spectra.abs().log1p()).permute(2, 0, 1).log_softmax(2)
                lengths = batch.lengths["audio"] // HOP + 1, batch.lengths["text"]
                each = nn.functional.ctc_loss(
                    scores, batch["text"].long(), *lengths, reduction="none", zero_infinity=True
                )
                loss = each[batch.mask].mean()
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                losses.append(loss.item())
            print(f"epoch {epoch} loss {sum(losses) / len(losses):.3f}")


if __name__ == "__main__":
    main()
