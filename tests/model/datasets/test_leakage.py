import pytest

from model import datasets
from model.errors import YolodError
from model.training.splits import load_splits
from tests.support.datasets import DOG_XML, IMAGE_BYTES, YOLO_LINE, format_xml, write_files
from tests.support.training import make_options

NAMES = {"classes.txt": "no\ndog"}
STEMS = ("a", "b", "c")  # of the training, the validation and the test image


def make_files(image_directories, label_directories=None, label_suffix="txt"):
    """Return one labeled image per stem, in the directories at the stem's index."""
    label = YOLO_LINE if label_suffix == "txt" else format_xml(DOG_XML)
    files = {}
    for index, stem in enumerate(STEMS):
        files[f"{image_directories[index]}/{stem}.jpg"] = IMAGE_BYTES
        files[f"{(label_directories or image_directories)[index]}/{stem}.{label_suffix}"] = label
    return files


def get_stems(dataset):
    return [sample.image_path.stem for sample in dataset.samples]


ROBOFLOW_FILES = make_files(
    ["train/images", "valid/images", "test/images"], ["train/labels", "valid/labels", "test/labels"]
)
POOLED_VOC_FILES = make_files(["VOC/JPEGImages"] * 3, ["VOC/Annotations"] * 3, "xml")
LAYOUTS = {
    "data.yaml": make_files("xyz") | {"data.yaml": "train: x\nval: y\ntest: z\nnc: 2"},
    "other YAML name": make_files("xyz") | {"pets.yml": "Train: x\nValidation: y\nTest: z\nnc: 2"},
    "nested splits": make_files(["x", "x/y", "x/z"])
    | {"data.yaml": "train: x\nval: x/y\ntest: x/z\nnc: 2"},
    "Roboflow without data.yaml": ROBOFLOW_FILES | NAMES,
    "Roboflow VOC": make_files(["train", "valid", "test"], label_suffix="xml"),
    "Roboflow Darknet": make_files(["train", "valid", "test"])
    | {f"{split}/_darknet.labels": "no\ndog" for split in ("train", "valid", "test")},
    "CVAT YOLO": make_files(["obj_Train_data", "obj_Validation_data", "obj_Test_data"]) | NAMES,
    "wrapper directory": make_files(["test/test_tube", "test/val2017", "test/test-dev"]) | NAMES,
    "VOC with split images": make_files(["train", "val", "test"], ["Annotations"] * 3, "xml"),
    "VOC with split XML": make_files(["JPEGImages"] * 3, ["train", "val", "test"], "xml"),
    "VOCdevkit": POOLED_VOC_FILES
    | {"VOC/ImageSets/Main/trainval.txt": "a\nb", "VOC/ImageSets/Main/dog_test.txt": "a 1"}
    | {"VOC/ImageSets/Main/val.txt": "b", "VOC/ImageSets/Main/test.txt": "c"},
    "Darknet lists": make_files(["obj"] * 3)
    | {"train.txt": "obj/a.jpg\nobj/c.jpg", "valid.txt": "obj/b.jpg", "test.txt": "obj/c.jpg"}
    | NAMES,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_load_splits_keeps_splits_of_directory_apart(tmp_path, layout):
    write_files(tmp_path, LAYOUTS[layout])
    training, validation = load_splits(make_options(tmp_path))
    test = datasets.load_dataset([tmp_path], "test")
    assert [get_stems(split) for split in (training, validation, test)] == [["a"], ["b"], ["c"]]


def test_load_splits_accepts_missing_test_directory_and_warns_if_val_is_train(tmp_path):
    write_files(tmp_path, make_files("xyz") | {"data.yaml": "train: x\nval: x\ntest: t\nnc: 2"})
    training, validation = load_splits(make_options(tmp_path))
    assert get_stems(training) == get_stems(validation) == ["a"]
    assert "validation mAP is too high" in training.describe()


def test_load_splits_rejects_training_on_test_split(tmp_path):
    write_files(tmp_path, make_files("xyz") | {"data.yaml": "train: x\ntest: y/../x\nnc: 2"})
    with pytest.raises(YolodError, match="every training image is also in the `test` split"):
        load_splits(make_options(tmp_path / "data.yaml"))


def test_load_splits_holds_out_every_copy_of_repeated_image(tmp_path):
    files = {f"{index}.jpg": IMAGE_BYTES for index in range(10)}
    files |= {"list.txt": "\n".join([*files, *files])} | NAMES
    write_files(tmp_path, files | {f"{index}.txt": YOLO_LINE for index in range(10)})
    training, validation = load_splits(make_options(tmp_path / "list.txt", holdout=0.5))
    assert len(validation.samples) == 5
    assert not set(get_stems(training)) & set(get_stems(validation))


def test_load_splits_rejects_image_directory_that_serves_both_splits(tmp_path):
    files = {"train.txt": "a.jpg", "val.txt": "a.jpg"} | NAMES
    write_files(tmp_path, make_files("xyz") | files)
    options = make_options(tmp_path / "train.txt", val=tmp_path / "val.txt", images=tmp_path / "x")
    with pytest.raises(YolodError, match="both the training data and --val name"):
        load_splits(options)


def test_load_splits_applies_data_flags_to_both_splits(tmp_path):
    invalid_files = {
        f"{split}/{name}": content
        for split in ("train", "valid")
        for name, content in (("images/z.jpg", IMAGE_BYTES), ("labels/z.txt", "x"))
    }
    write_files(tmp_path, ROBOFLOW_FILES | NAMES | invalid_files)
    with pytest.raises(YolodError, match=r"(?s)2 errors.*train/labels/z.txt.*valid/labels/z.txt"):
        load_splits(make_options(tmp_path))
    splits = load_splits(make_options(tmp_path, skip_invalid=True, class_map="dog=pet"))
    assert [[sample.labels for sample in split.samples] for split in splits] == [[("pet",)]] * 2


def test_load_splits_rejects_directory_with_only_test_list(tmp_path):
    write_files(tmp_path, POOLED_VOC_FILES | {"VOC/ImageSets/Main/test.txt": "a\nb\nc"})
    with pytest.raises(YolodError, match="no `train` split"):
        load_splits(make_options(tmp_path))
