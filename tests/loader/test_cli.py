import re
import subprocess
import sys

import numpy as np
import pytest

from loader.cli.run import DrawTally, Tally
from tests.helpers import environment, run

LOADER = [sys.executable, "-m", "loader"]


@pytest.mark.ray
def test_run_feeds_trainers_through_actors_and_checks_them(mixed_folder):
    options = "--trainers 3 --epochs 2 --batch-size 10 --shuffle --field id --field tokens --workers 2"
    output = run([*LOADER, "run", f"{mixed_folder}/*.tfrecord", *options.split()])
    assert "3 trainers, 2 epochs: 74 steps each" in output
    assert re.search(r"2,216 records in .* [\d,]+ records/s", output)
    assert output.endswith("OK: every record arrived exactly once per epoch\n")


@pytest.mark.parametrize(
    ("last_batch", "batch_size", "ending"),
    [
        ("roll_over", 50, "but for 24 rolled over to the next epoch"),
        ("roll_over", 1500, "but for 324 rolled over to the next epoch"),
        ("discard", 50, "but for 24 discarded"),
    ],
)
def test_run_takes_a_config_and_accounts_for_the_remainder(
    mixed_folder, tmp_path, last_batch, batch_size, ending
):
    config = tmp_path / "config.yaml"
    config.write_text(
        f"dataset: {{files: {mixed_folder}, fields: [id]}}\nbatch_size: 1\nlast_batch: {last_batch}"
    )
    options = f"--trainers 2 --epochs 3 --workers 0 --batch-size {batch_size}"
    assert run([*LOADER, "run", config, *options.split()]).endswith(f"{ending}\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--field lable", "no field 'lable'"),
        ("--last-batch rollover", "roll_over"),
        ("", "field 'tags'.* is missing"),
    ],
)
def test_an_error_is_one_message_and_a_failing_status(mixed_folder, options, message):
    command = [*LOADER, "run", mixed_folder, "--workers=0", "--trainers=2", *options.split()]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(f"error: .*{message}.*\n", result.stderr)


@pytest.mark.parametrize(
    ("second_rank", "steps", "problem"),
    [
        ([1, 3], 1, None),
        ([1, 2], 1, "4 rows of 3"),
        ([1, 1], 1, "4 rows of 3"),
        ([1], 1, "3 rows"),
        ([1, 3], 2, "unequal"),
    ],
)
def test_the_check_notices_repeats_losses_and_unequal_steps(second_rank, steps, problem):
    tally = Tally(count=4, batch_size=2, trainers=2, epochs=1, last_batch="pad")
    tally.add(0, 1, np.zeros(2, int), np.array([0, 2]))
    tally.add(1, steps, np.zeros(len(second_rank), int), np.array(second_rank))
    assert [problem in found for found in tally.problems()] == ([True] if problem else [])


@pytest.mark.ray
def test_the_demo_learns_and_shows_roll_over_and_hard_reset():
    output = run([*LOADER, "demo"])
    rows = [line.split() for line in output.splitlines() if re.match(r" +\d", line)]
    assert [int(row[1]) for row in rows] == [0, 19, 38, 57, 12, 0, 19, 38]
    assert "hard_reset() drops the 31 left over" in output
    assert float(rows[-1][5]) < float(rows[0][5]) / 5


def test_run_and_verify_take_a_packed_mix(mixed_folder, tmp_path):
    sources = ", ".join(f"{{files: {mixed_folder}/{n}.tfrecord, fields: [tokens]}}" for n in (3, 4))
    config = tmp_path / "config.yaml"
    config.write_text(
        f"dataset: {{mix: [{sources}]}}\nbatch_size: 2\nbatching: {{Packed: "
        f"{{field: tokens, length: 9, method: concat}}}}"
    )
    output = run([*LOADER, "run", config, "--trainers=2", "--epochs=2", "--workers=0"])
    assert "400 records in" in output
    assert output.endswith("OK: every record arrived as often as the mix draws it\n")
    assert run([*LOADER, "verify", config, "--workers=0"]) == "OK: 1,100 records in 2 files\n"


def test_the_check_of_a_mix_finds_records_that_come_too_often_or_too_seldom():
    tally = DrawTally(np.array([2, 1, 1]), 1, "pad")
    tally.add(0, 1, np.zeros(4), np.array([0, 0, 1, 1]))
    assert tally.problems() == ["1 records arrived too often", "1 records arrived too seldom"]
