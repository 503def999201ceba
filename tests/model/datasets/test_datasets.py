import contextlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from model import datasets
from model.errors import YolodError
from tests.support.datasets import (
    BOX,
    DOG_XML,
    IMAGE_BYTES,
    YOLO_LINE,
    format_coco,
    format_xml,
    make_image_files,
    write_files,
)
from tests.support.images import encode_image, write_voc

LAYOUTS = {
    "VOC split": (
        "ImageSets/Main/all.txt",
        {"ImageSets/Main/all.txt": "a \n\nb\n", **make_image_files("JPEGImages/")}
        | {"Annotations/a.XML": format_xml(DOG_XML), "Annotations/b.xml": format_xml()},
    ),
    "LabelImg": (
        ".",
        {"a.xml": format_xml(DOG_XML), "b.xml": format_xml(), **make_image_files("")},
    ),
    "COCO": (
        "annotations/instances_val.json",
        {"annotations/instances_val.json": format_coco(), **make_image_files("val/")},
    ),
    "Label Studio": (
        "result.json",
        {
            "result.json": format_coco("C:\\upload\\a.JPG", image_id="3", iscrowd=0),
            **make_image_files("images/"),
        },
    ),
    "Ultralytics": (
        "data.yaml",
        {"data.yaml": "path: .\ntrain: images/train\nnames:\n  1: dog\n  0: no\n"}
        | {"labels/train/a.TXT": f"\n{YOLO_LINE} \n\n", **make_image_files("images/train/")},
    ),
    "Roboflow polygons": (
        "data.yaml",
        {"data.yaml": "train: ../train/images\nnc: 2\nnames: ['no', dog]\n"}
        | {"train/labels/a.txt": "1 0.1 0.1 0.6 0.2 0.3 0.6", "train/labels/b.txt": ""}
        | make_image_files("train/images/"),
    ),
    "YOLO directory": (
        ".",
        {"classes.txt": "no\ndog\n\n", "a.txt": YOLO_LINE, **make_image_files("")},
    ),
    "Darknet list": (
        "train.txt",
        {"train.txt": "data/obj/a.JPG\ndata/obj/b.png\n", "obj.names": "no\ndog"}
        | {"obj/a.txt": "1.0\t3.5e-1 .35 .5 .5", **make_image_files("obj/")},
    ),
    "LabelMe VOC": (
        ".",
        {"Annotations/a.xml": format_xml(DOG_XML), "Annotations/b.xml": format_xml()}
        | make_image_files("JPEGImages/")
        | make_image_files("AnnotationsVisualization/")
        | make_image_files("previews/"),
    ),
    "VOC class list": (
        "ImageSets/Main/dog_val.txt",
        {"ImageSets/Main/dog_val.txt": "a  1\nb -1\n", **make_image_files("JPEGImages/")}
        | {"Annotations/a.xml": format_xml(DOG_XML), "Annotations/b.xml": format_xml()},
    ),
    "CVAT VOC with subdirectories": (
        "ImageSets/Main/default.txt",
        {"ImageSets/Main/default.txt": "y/a\ny/b\n", "Annotations/x/a.xml": format_xml()}
        | {"Annotations/y/a.xml": format_xml(DOG_XML), "Annotations/y/b.xml": format_xml()}
        | make_image_files("JPEGImages/y/")
        | {"JPEGImages/x/a.JPG": b"another image"},
    ),
    "CVAT Ultralytics": (
        "data.yaml",
        {"data.yaml": "path: .\nTrain: Train.txt\nval: null\nnames: [no, dog]"}
        | {"Train.txt": "data/images/Train/a.JPG\ndata/images/Train/b.png"}
        | {"labels/Train/a.txt": YOLO_LINE, **make_image_files("images/Train/")},
    ),
    "DETR": (
        "annotations/custom_val.json",
        {"annotations/custom_val.json": format_coco(), "train2017/a.JPG": b"another image"}
        | make_image_files("val2017/"),
    ),
    "Roboflow COCO": (
        "c.json",
        make_image_files("")
        | {
            "c.json": format_coco(
                categories=[
                    {"id": 0, "name": "pets", "supercategory": "none"},
                    {"id": 40, "name": "dog", "supercategory": "pets"},
                ]
            )
        },
    ),
    "LabelMe COCO": (
        "annotations.json",
        make_image_files("JPEGImages/")
        | {
            "annotations.json": format_coco(
                "JPEGImages/a.JPG",
                categories=[
                    {"id": 0, "name": "_background_", "supercategory": None},
                    {"id": 40, "name": "dog", "supercategory": None},
                ],
            )
        },
    ),
    "COCO from a data frame": (
        "c.json",
        {"c.json": format_coco(image_id=3.0, category_id=40.0, iscrowd=0.0, area=float("nan"))}
        | make_image_files(""),
    ),
    "COCO polygon without bbox": (
        "c.json",
        {"c.json": format_coco(bbox=[], segmentation=[[20, 10, 120, 30, 50, 60]], iscrowd=None)}
        | make_image_files(""),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_load_dataset_returns_same_samples_for_every_layout(tmp_path, layout):
    path, files = LAYOUTS[layout]
    write_files(tmp_path, files)
    dataset = datasets.load_dataset([tmp_path / path], "train")
    assert dataset.classes in [("no", "dog"), ("dog",)]
    assert [(sample.image_path.name, sample.labels) for sample in dataset.samples] == [
        ("a.JPG", ("dog",)),
        ("b.png", ()),
    ]
    assert dataset.samples[0].boxes == pytest.approx(np.array([BOX]))


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("labels_follow_exif", [True, False])
def test_load_dataset_returns_exif_oriented_boxes(tmp_path, orientation, labels_follow_exif):
    image = Image.new("L", (200, 100))
    image.paste(255, BOX)
    image.getexif()[0x0112] = orientation
    oriented = ImageOps.exif_transpose(image)
    labeled = oriented if labels_follow_exif else image
    x1, y1, x2, y2 = labeled.getbbox()
    size = {"width": labeled.width, "height": labeled.height}
    files = {
        "a.JPG": encode_image(image, exif=image.getexif()),
        "b.png": IMAGE_BYTES,
        "c.json": format_coco(image_fields=size, bbox=[x1, y1, x2 - x1, y2 - y1]),
    }
    write_files(tmp_path, files)
    sample = datasets.load_dataset([tmp_path / "c.json"], "train").samples[0]
    assert (sample.size, sample.boxes.tolist()) == ((100, 200), [list(oriented.getbbox())])


def assert_load_fails(root, path, files, expected_message):
    write_files(root, make_image_files("") | {"classes.txt": "no\ndog"} | files)
    with pytest.raises(YolodError, match=expected_message):
        datasets.load_dataset([root / path], "train")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (f"{YOLO_LINE}\n\n2 .5 .5 .1 .1", "line 3: class id must be 0 to 1, got 2"),
        ("0 50 50 10 10", "line 1: coordinates must be normalized .* got 50"),
        ("0 .5 .5 nan .1", "line 1: coordinates .* got nan"),
        ("0 0,5 0,5 0,1 0,1", "line 1: expected `class"),
        ("0 .5 .5 .1 .1 0.93", "line 1: expected `class"),
        ("0 .5 .5 -.02 .1", "line 1: box x1=102 y1=45 x2=98 y2=55 has a negative size"),
    ],
)
def test_load_dataset_reports_line_of_invalid_yolo_label(tmp_path, text, expected_message):
    assert_load_fails(tmp_path, ".", {"a.txt": text}, f"a.txt, {expected_message}")


@pytest.mark.parametrize(
    ("objects", "expected_message"),
    [
        ([DOG_XML, DOG_XML.replace("120", "x")], "a.xml, line 4: <bndbox> must contain 4"),
        ([DOG_XML.replace("120", "5")], "a.xml, line 2: box .* has a negative size"),
        ([DOG_XML.replace("dog", "")], "a.xml, line 2: <object> has no <name>"),
        ([DOG_XML.replace("<bndbox>", "<difficult>2</difficult><bndbox>")], "0 or 1, got '2'"),
        (["<object>"], "a.xml: mismatched tag: line 2"),
    ],
)
def test_load_dataset_reports_line_of_invalid_voc_object(tmp_path, objects, expected_message):
    assert_load_fails(tmp_path, ".", {"a.xml": format_xml(*objects)}, expected_message)


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"bbox": [300, 0, 5, 5]}, r"\[0\] \(id 7\): box .* is outside the 200x100 image"),
        ({"bbox": [1, 2]}, r"\(id 7\): `bbox` must contain 4 numbers, got 2"),
        ({"bbox": ["a", 2, 3, 4]}, r"\(id 7\): Expected `float`"),
        ({"bbox": []}, "expected a `bbox` or a polygon"),
        ({"category_id": 5}, "category_id 5 is not in `categories`"),
        ({"name": "z.jpg"}, "'z.jpg' was not found in .* pass --images"),
        ({"image_fields": {"id": 9}}, "`images` contains a duplicate id"),
        ({"image_fields": {"width": 400, "height": 200}}, "is 200x100, .* declares 400x200"),
    ],
)
def test_load_dataset_rejects_invalid_coco_record(tmp_path, fields, expected_message):
    assert_load_fails(tmp_path, "c.json", {"c.json": format_coco(**fields)}, expected_message)


@pytest.mark.parametrize(
    ("path", "files", "expected_message"),
    [
        (".", {}, "no image has a .txt file"),
        (".", {"a.txt": "", "b.png": IMAGE_BYTES[:300]}, "b.png: "),
        (".", {"c.xml": format_xml()}, r"c.xml: expected 1 image named c\.\*, found 0"),
        ("d.yaml", {"d.yaml": "train: absent\nnames: [a]"}, "`train` path .*absent does not exist"),
        ("d.yaml", {"d.yaml": "train: .\nnames: [a"}, "d.yaml: .*line 2"),
        ("d.yaml", {"d.yaml": "train: .\nnames: {0: a, 2: b}"}, r"0 to 1, got \[0, 2\]"),
        ("d.yaml", {"d.yaml": "default: .\nnames: [a]"}, "d.yaml has no `train` key"),
        ("d.yaml", {"d.yaml": "train: ."}, "d.yaml has no `names` or `nc` key"),
        ("d.yaml", {"d.yaml": "train: .\nnames: [a, ' ']"}, "the name of class 1 is blank"),
        (".", {"classes.txt": "no\n\ndog"}, "classes.txt: the name of class 1 is blank"),
        (".", {"a.xml": b'<?xml version="1.0" encoding="gb2312"?><a/>'}, "a.xml: .* 'gb2312'"),
        (".", {"a.xml": b'<?xml version="1.0" encoding="ANSI"?><a/>'}, "a.xml: .* 'ANSI'"),
        (
            "list.txt",
            {"list.txt": "a.JPG\nz.jpg", "a.txt": ""},
            "line 2: image 'z.jpg' does not exist",
        ),
    ],
)
def test_load_dataset_rejects_missing_or_corrupt_file(tmp_path, path, files, expected_message):
    assert_load_fails(tmp_path, path, files, expected_message)


def test_load_dataset_warns_about_unmatched_files_and_excluded_classes(tmp_path):
    write_files(tmp_path, LAYOUTS["YOLO directory"][1] | {"z.txt": YOLO_LINE})
    dataset = datasets.load_dataset([tmp_path], "train", selected_classes=["no"])
    assert (dataset.classes, dataset.samples[0].labels) == (("no",), ())
    assert [warning.partition(":")[0] for warning in dataset.warnings] == [
        "1 images have no .txt file and are treated as background",
        "1 .txt files have no image",
        "1 objects of other classes are treated as background",
    ]


def test_load_dataset_warns_about_crowd_boxes(tmp_path):
    write_files(tmp_path, make_image_files("") | {"c.json": format_coco(iscrowd=1)})
    assert "1 crowd boxes" in datasets.load_dataset([tmp_path / "c.json"], "train").describe()


def test_load_dataset_reads_difficult_flag_and_skips_images_without_xml(tmp_path):
    difficult_dog = DOG_XML.replace("<bndbox>", "<difficult>1</difficult><bndbox>")
    write_files(tmp_path, LAYOUTS["YOLO directory"][1] | {"a.xml": format_xml(difficult_dog)})
    dataset = datasets.load_dataset([tmp_path], "train")
    assert [sample.difficult.tolist() for sample in dataset.samples] == [[True]]
    assert "1 images have no XML" in dataset.describe()


def test_load_dataset_rejects_unknown_selected_class(tmp_path):
    write_files(tmp_path, LAYOUTS["LabelImg"][1])
    with pytest.raises(YolodError, match="no class 'cow', only dog"):
        datasets.load_dataset([tmp_path], "train", selected_classes=["cow"])


def test_load_dataset_clips_boxes_to_image(tmp_path):
    split = write_voc(tmp_path, [(IMAGE_BYTES, [("dog", 0, 0, 201, 100)])])
    assert datasets.load_dataset([split], "train").samples[0].boxes.tolist() == [[0, 0, 200, 100]]


@pytest.mark.parametrize(
    ("config", "line"),
    [
        ("kpt_shape: [3, 2]", f"{YOLO_LINE} .2 .2 .3 .2 .4 .4"),
        ("kpt_shape: [2, 3]", f"{YOLO_LINE} .2 .2 1 1.3 .2 0"),
        ("kpt_shape: [1, 3]", f"{YOLO_LINE} .2 .2 2 14"),
        ("", f"{YOLO_LINE} .2 .2 2 0 0 0"),
        ("", f"{YOLO_LINE} 7"),
        ("", f"{YOLO_LINE}\n{YOLO_LINE}"),
        ("", "1 .1 .1 .6 .1 .6 .6 .1 .6"),
        ("task: obb", "1 .1 .1 .6 .1 .6 .6 .1 .6 7"),
    ],
)
@pytest.mark.parametrize("path", ["data.yaml", "images"])
def test_load_dataset_reads_box_of_pose_track_and_oriented_labels(tmp_path, path, config, line):
    files = {"data.yaml": f"train: images\nnames: [no, dog]\n{config}", "labels/a.txt": line}
    write_files(tmp_path, files | make_image_files("images/"))
    sample = datasets.load_dataset([tmp_path / path], "train").samples[0]
    assert sample.boxes == pytest.approx(np.array([BOX]))


@pytest.mark.parametrize(
    ("config", "expected_message"),
    [("", "polygons or boxes with keypoints"), ("kpt_shape: [4, 2]", "needs 13 columns, got 11")],
)
def test_load_dataset_rejects_keypoints_without_matching_shape(tmp_path, config, expected_message):
    files = {"d.yaml": f"train: .\nnc: 2\n{config}", "a.txt": f"{YOLO_LINE} .2 .2 .3 .2 .4 .4"}
    assert_load_fails(tmp_path, "d.yaml", files, expected_message)


@pytest.mark.parametrize(
    ("files", "expected_classes"),
    [
        ({"classes.txt": "#1 bolt\nnut\n\n"}, ("#1 bolt", "nut")),
        ({"data.yaml": "train: .\nnc: 2"}, ("class_0", "class_1")),
        ({"data.yaml": "train: .\nnames: [null, 007]"}, ("null", "007")),
        ({"data.yaml": "train: .\nnames: [crane, crane]"}, ("crane",)),
    ],
)
def test_load_dataset_keeps_class_ids_aligned_with_names(tmp_path, files, expected_classes):
    write_files(tmp_path, files | {"a.txt": YOLO_LINE} | make_image_files(""))
    dataset = datasets.load_dataset([tmp_path], "train")
    assert (dataset.classes, dataset.samples[0].labels) == (expected_classes, expected_classes[-1:])


@pytest.mark.parametrize(
    "config", ["train: list.txt", "path: storage/dataset\ntrain: images"], ids=["list", "path"]
)
def test_load_dataset_resolves_paths_against_working_directory(tmp_path, config):
    files = {"a/b/d.yaml": f"{config}\nnc: 2", "a/b/list.txt": "storage/dataset/images/a.JPG"}
    files |= {"storage/dataset/labels/a.txt": YOLO_LINE}
    write_files(tmp_path, files | make_image_files("storage/dataset/images/"))
    with contextlib.chdir(tmp_path):
        dataset = datasets.load_dataset([tmp_path / "a/b/d.yaml"], "train")
    assert dataset.samples[0].labels == ("class_1",)


@pytest.mark.parametrize(
    ("path", "files"),
    [
        ("c.json", {"c.json": format_coco(bbox=[20, 10, 1.03, 0])}),
        (".", {"a.txt": "0 .5 .5 0 .1", "classes.txt": "dog"}),
        (".", {"a.xml": format_xml(DOG_XML.replace("120", "20"))}),
    ],
)
def test_load_dataset_skips_and_counts_boxes_without_area(tmp_path, path, files):
    write_files(tmp_path, files | make_image_files(""))
    dataset = datasets.load_dataset([tmp_path / path], "train")
    assert dataset.samples[0].boxes.shape == (0, 4)
    assert "1 boxes have no area and are skipped" in dataset.warnings


def test_load_dataset_counts_annotations_of_unlisted_images(tmp_path):
    write_files(tmp_path, make_image_files("") | {"c.json": format_coco(image_id=5)})
    dataset = datasets.load_dataset([tmp_path / "c.json"], "train")
    assert "1 annotations have an image_id that is not in `images`" in dataset.describe()


@pytest.mark.parametrize(
    ("path", "files"),
    [
        ("c.json", {"c.json": format_coco()}),
        (".", {"a.xml": format_xml(DOG_XML)}),
        (".", {"labels/a.txt": YOLO_LINE, "classes.txt": "no\ndog"}),
        (
            "ImageSets/Main/a.txt",
            {"ImageSets/Main/a.txt": "a", "Annotations/a.xml": format_xml(DOG_XML)},
        ),
        ("list.txt", {"list.txt": "/other/host/a.JPG", "classes.txt": "no\ndog"}),
    ],
)
def test_load_dataset_finds_images_in_image_directory(tmp_path, path, files):
    label_root, image_directory = tmp_path / "x/y", tmp_path / "storage"
    write_files(label_root, files)
    write_files(image_directory, make_image_files(""))
    if path == "list.txt":
        write_files(image_directory, {"a.txt": YOLO_LINE})
    with pytest.raises(YolodError, match="--images"):
        datasets.load_dataset([label_root / path], "train")
    dataset = datasets.load_dataset([label_root / path], "train", image_directory=image_directory)
    assert dataset.samples[0].image_path == image_directory / "a.JPG"
    assert dataset.samples[0].labels == ("dog",)


def test_load_dataset_rejects_coco_image_in_two_directories_of_its_split(tmp_path):
    files = {"annotations/custom_val.json": format_coco()}
    write_files(tmp_path, files | make_image_files("val2014/") | make_image_files("val2017/"))
    with pytest.raises(YolodError, match=r"is both .*val2014.*val2017.*--images"):
        datasets.load_dataset([tmp_path / "annotations/custom_val.json"], "val")


def test_load_dataset_reports_or_skips_all_invalid_images(tmp_path):
    files = {"a.txt": f"5 .5 .5 .1 .1\n{YOLO_LINE}\nx", "b.txt": YOLO_LINE, "c.jpg": b"junk"}
    write_files(tmp_path, files | make_image_files("") | {"classes.txt": "no\ndog"})
    expected_message = r"(?s)3 errors.*--skip-invalid.*a.txt, line 1.*a.txt, line 3.*c.jpg"
    with pytest.raises(YolodError, match=expected_message):
        datasets.load_dataset([tmp_path], "train")
    dataset = datasets.load_dataset([tmp_path], "train", skip_invalid=True)
    assert [sample.image_path.name for sample in dataset.samples] == ["b.png"]
    assert "3 errors, whose images are skipped" in dataset.describe()


def test_load_dataset_bounds_error_report(tmp_path):
    write_files(tmp_path, LAYOUTS["YOLO directory"][1] | {"a.txt": "x\n" * 1000})
    with pytest.raises(YolodError, match=r"(?s)1000 errors.*and 950 more$") as error:
        datasets.load_dataset([tmp_path], "train")
    assert len(str(error.value).splitlines()) == 52


def test_load_dataset_merges_classes_before_selecting_them(tmp_path):
    objects = [DOG_XML.replace("dog", name) for name in ("Pedestrian", "rider", "Car", "dog")]
    write_files(tmp_path, make_image_files("") | {"a.xml": format_xml(*objects)})
    class_map = {"pedestrian": "person", "rider": "person", "sofa": "couch"}
    dataset = datasets.load_dataset(
        [tmp_path], "train", None, ["person", "car"], class_map=class_map
    )
    assert dataset.classes == ("person", "car")
    assert dataset.samples[0].labels == ("person", "person", "car")
    assert "--class-map names absent classes: sofa" in dataset.warnings
