import h5py
import numpy as np
import pytest
from genome_files import GEOMETRY, opened, predicted_windows, write_folder
from hypothesis import given, settings
from hypothesis import strategies as st

from trainkeel.base.errors import InputError
from trainkeel.genome.evaluate.writers import output_files, write_tracks
from trainkeel.genome.windows import Tracks

SIZES = {"chr2": 100, "chr10": 40, "short": 5}
TRACKS = Tracks((4, 5), ("a+", "b/é"), ("first", "second"))


def make_windows(folder, bed=None):
    (folder / "g.fa").write_text(
        "".join(f">{name}\n{'C' * size}\n" for name, size in SIZES.items())
    )
    (folder / "x.bed").write_text(bed or "")
    return predicted_windows(folder / "g.fa", bed and folder / "x.bed", folder / "cache")


def predict(path, windows, tracks=TRACKS):
    values = np.random.default_rng(0).random((len(windows), 8, len(tracks)), np.float32)
    rows = ({"prediction": np.asarray(row)} for row in values)
    write_tracks(output_files(path, tracks), windows, tracks, GEOMETRY, rows)
    return values


def test_tiles_cover_every_base_once(tmp_path):
    windows = list(make_windows(tmp_path))
    assert [(w.interval.chromosome, w.interval.start) for w in windows] == [
        (name, start) for name, size in SIZES.items() for start in range(0, size, 32)
    ]
    assert windows[-1].bases.tolist() == [4] * 16 + [1] * 5 + [4] * 43
    assert windows[0].targets is None


def test_another_length_is_centred_aloud_and_a_misfit_is_refused(tmp_path, caplog):
    assert str(make_windows(tmp_path, "chr2\t50\t51\n").interval(0)) == "chr2:34-66"
    assert "line 1 has 1" in caplog.text
    for bed, words in (("2\t0\t32\n", "'chr2' for '2'"), ("chr2\t70\t102\n", "chr2:70-102")):
        with pytest.raises(InputError, match=words):
            make_windows(tmp_path, bed)


def test_hdf5_keeps_the_order_and_the_names(tmp_path):
    windows = make_windows(tmp_path, "chr2\t60\t92\nchr10\t0\t32\nchr2\t1\t33\n")
    values = predict(tmp_path / "out.h5", windows)
    with h5py.File(tmp_path / "out.h5") as file:
        assert np.array_equal(file["preds"], values)
        assert list(file["chrom"].asstr()) == ["chr2", "chr10", "chr2"]
        assert (list(file["start"]), list(file["end"])) == ([60, 0, 1], [92, 32, 33])
        assert tuple(file["identifier"].asstr()) == TRACKS.identifiers


@settings(max_examples=20)
@given(st.lists(st.tuples(st.sampled_from(list(SIZES)), st.integers(0, 99)), max_size=6))
def test_a_bigwig_holds_the_mean_of_the_windows_over_each_base(tmp_path_factory, centres):
    pybigtools = pytest.importorskip("pybigtools")
    folder = tmp_path_factory.mktemp("bigwig")
    bed = "".join(f"{name}\t{at % SIZES[name]}\t{at % SIZES[name] + 1}\n" for name, at in centres)
    windows = make_windows(folder, bed or None)
    values = predict(folder / "out.bw", windows)
    assert sorted(p.name for p in folder.glob("out*")) == ["out.a+.bw", "out.b__.bw"]
    for track, path in enumerate(output_files(folder / "out.bw", TRACKS)):
        file = pybigtools.open(str(path))
        assert set(file.chroms()) == {window.interval.chromosome for window in windows}
        for name, size in file.chroms().items():
            total, count = np.zeros((2, 16 + SIZES[name] + 32))
            for window, bins in zip(windows, values[..., track], strict=True):
                if window.interval.chromosome == name:
                    total[16 + window.interval.start :][:32] += bins.repeat(4)
                    count[16 + window.interval.start :][:32] += 1
            expected = np.where(count, total / np.maximum(count, 1), -1)[16:-32]
            assert file.values(name, 0, size, fillna=-1) == pytest.approx(expected, rel=1e-6)


def test_a_folder_gives_its_own_sizes_or_a_refusal(tmp_path):
    pybigtools = pytest.importorskip("pybigtools")
    folder = write_folder(tmp_path / "data")
    predict(tmp_path / "one.bw", opened(folder, tmp_path).split("train"), Tracks.unnamed(1))
    assert pybigtools.open(str(tmp_path / "one.bw")).chroms() == {"chr1": 224}
    (folder / "sequences.bed").unlink()
    windows = opened(folder, tmp_path).split("train")
    with pytest.raises(InputError, match=r"sequences\.bed"):
        predict(tmp_path / "two.bw", windows)
    predict(tmp_path / "two.h5", windows)
    with h5py.File(tmp_path / "two.h5") as file:
        assert "chrom" not in file


def test_tracks_of_one_name_get_a_file_each(tmp_path):
    files = output_files(tmp_path / "p.bw", Tracks((4, 5), ("a", "A"), ("", "")))
    assert [file.name for file in files] == ["p.4.a.bw", "p.5.A.bw"]


@pytest.mark.parametrize("name", ["out.h5", "out.bw"])
def test_too_few_predictions_are_no_output(tmp_path, name):
    if name == "out.bw":
        pytest.importorskip("pybigtools")
    windows, rows = make_windows(tmp_path), [{"prediction": np.ones((8, 1))}]
    with pytest.raises(ValueError, match="is shorter"):
        write_tracks([tmp_path / name], windows, Tracks.unnamed(1), GEOMETRY, rows)


@pytest.mark.parametrize("name", ["out.BigWig", "out.BW"])
def test_a_bigwig_is_written_under_a_suffix_in_any_case(tmp_path, name):
    pytest.importorskip("pybigtools")
    for path in (tmp_path / name, tmp_path / "plain.bw"):
        predict(path, make_windows(tmp_path), Tracks.unnamed(1))
    assert (tmp_path / name).read_bytes() == (tmp_path / "plain.bw").read_bytes()


def test_a_name_of_no_format_is_refused(tmp_path):
    with pytest.raises(InputError, match="names no format"):
        output_files(tmp_path / "out.csv", TRACKS)
