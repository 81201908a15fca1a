"""Archives and folders: what is found in them, and that nothing leaves them."""

import gzip
import zipfile

import pytest

from seqkit.recipes.errors import InputError
from seqkit.recipes.reading.columns import Columns
from seqkit.recipes.reading.corpus import read_corpus
from seqkit.recipes.reading.labelled import read_labelled
from seqkit.recipes.reading.lines import read_lines
from seqkit.recipes.reading.splits import read_splits
from seqkit.recipes.reading.unlabelled import read_texts

TABLE = b"label,text\npos,good\nneg,bad\n"


def texts(examples):
    return [item.text for item in examples]


def class_files(*folders):
    names = [f"{folder}/{label}/1.txt" for folder in folders for label in ("neg", "pos")]
    return {name: name.encode() for name in names}


def test_an_archive_of_one_file_is_that_file(archive):
    path = archive({"my data/new.csv": TABLE, "__MACOSX/my data/._new.csv": b"?", ".DS_Store": b""})
    new = read_texts(*read_lines(path), Columns(labelled=False))
    assert texts(read_labelled(path)) == texts(new) == ["good", "bad"]


def test_a_path_leads_into_an_archive(archive):
    path = archive({"./a.csv": TABLE, "in/b.gz": gzip.compress(b"b"), **class_files("x", "y")})
    assert texts(read_labelled(path / "a.csv")) == ["good", "bad"]
    assert read_lines(path / "in" / "b.gz")[1] == ["b"]
    assert texts(read_labelled(path / "y")) == ["y/neg/1.txt", "y/pos/1.txt"]
    with pytest.raises(InputError, match=r"c\.csv: is empty or missing"):
        read_labelled(path / "c.csv")


def test_an_archive_of_several_files_is_never_taken_for_text(archive):
    path = archive({"data/train.txt": b"a b\n" * 9, "data/test.txt": b"a b\n"})
    for read in (read_labelled, lambda path: read_corpus([path, None, None], None)):
        with pytest.raises(InputError, match=r"several files.*Name one, as in .*data/train\.txt"):
            read(path)


def test_nothing_is_extracted_and_no_name_or_link_leads_out(archive, tmp_path):
    (private := tmp_path / "private").write_text("private")
    path = archive({"a/1.txt": b"1", "a/2.txt": private, "../b/3.txt": b"3", "/b/4.txt": b"4"})
    assert texts(read_labelled(path)) == ["1", "4"]
    assert read_lines(archive({str(private): b"inside"}))[1] == ["inside"]
    assert set(tmp_path.rglob("*")) == {private, path}


def test_splits_are_found_by_their_usual_names_and_a_readme_is_no_class(archive):
    path = archive({**class_files("d/Training", "d/val", "d/TEST"), "d/README.txt": b"\xff"})
    splits, classes = read_splits([path, None, None], Columns(), None, 0)
    assert classes == ["neg", "pos"]
    assert [texts(examples) for examples in splits.values()] == [
        list(class_files(folder)) for folder in ("d/Training", "d/val", "d/TEST")
    ]


@pytest.mark.parametrize("folders", [("fit", "held"), ("train", "held"), ("a/train", "b/train")])
def test_folders_that_might_be_different_splits_are_never_mixed(archive, folders):
    with pytest.raises(InputError, match="has classes in several places"):
        read_labelled(archive(class_files(*folders)))


def test_a_class_folder_may_be_a_link(tmp_path):
    for name in ("data/a", "data/b", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "1.txt").write_text(name)
    (tmp_path / "data" / "c").symlink_to(tmp_path / "elsewhere")
    assert [item.label for item in read_labelled(tmp_path / "data")] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("name", "method", "message"),
    [
        ("[Content_Types].xml", zipfile.ZIP_DEFLATED, "is a spreadsheet"),
        ("a.csv", zipfile.ZIP_BZIP2, "unusual compression"),
    ],
)
def test_zip_files_that_are_refused(tmp_path, name, method, message):
    with zipfile.ZipFile(tmp_path / "file", "w", method) as file:
        file.writestr(name, TABLE)
    with pytest.raises(InputError, match=message):
        read_labelled(tmp_path / "file")


def test_harm_to_any_byte_gives_an_input_error_or_the_right_texts(archive):
    path = archive({"a.csv": TABLE})
    whole, refused = path.read_bytes(), 0
    for at, byte in enumerate(whole):
        for harmed in (whole[:at], whole[:at] + bytes([byte ^ 0xFF]) + whole[at + 1 :]):
            path.write_bytes(harmed)
            try:
                assert texts(read_labelled(path)) == ["good", "bad"]
            except InputError:
                refused += 1
    assert refused > len(whole)


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_a_zip_file_that_does_not_say_how_its_names_are_encoded(tmp_path, encoding):
    name = "négatif".encode(encoding)
    with zipfile.ZipFile(path := tmp_path / "data.zip", "w") as archive:
        archive.writestr("x" * len(name) + "/1.txt", "bad")
        archive.writestr("好/1.txt", "good")
    path.write_bytes(path.read_bytes().replace(b"x" * len(name), name))
    assert [item.label for item in read_labelled(path)] == ["négatif", "好"]
