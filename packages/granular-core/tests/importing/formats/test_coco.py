"""COCO's annotation files, as COCO and labelling tools publish them."""

import io
import json

import pytest

import granular
from granular.tools import import_data

POLYGON, RLE = [[1.5, 2, 3, 4, 5, 6]], {"counts": [5, 7], "size": [3, 4]}
CATEGORIES = [{"id": 1, "name": "person", "supercategory": "person"}, {"id": 3, "name": "car"}]
BOX = {"id": 7, "image_id": 1, "category_id": 3, "bbox": [1.5, 2, 3, 4], "area": 12, "iscrowd": 0}
CROWD = BOX | {"id": 900100000001, "category_id": 1, "iscrowd": 1, "segmentation": RLE}


def coco(names, annotations=None, categories=CATEGORIES):
    images = [{"file_name": name, "id": n, "width": 4} for n, name in enumerate(names, 1)]
    content = {"info": {"year": 2017}, "images": images, "categories": categories}
    return json.dumps(
        content | ({} if annotations is None else {"annotations": annotations})
    ).encode()


@pytest.fixture
def pictures(picture):
    return lambda names: {name: picture("PNG") + name.encode() for name in names.split()}


def test_all_tasks_and_splits(make, pictures, tmp_path):
    names, segment = ["1.jpg", "2.jpg"], {"id": 5, "category_id": 3, "bbox": [0, 0, 1, 1]}
    annotations = {
        "instances_train2017": coco(names, [BOX | {"segmentation": POLYGON}, CROWD]),
        "instances_val2017": coco(names[:1], []),
        "captions_train2017": coco(names, [{"image_id": 2, "id": 1, "caption": "A car. "}], []),
        "person_keypoints_train2017": coco(names, [BOX | {"keypoints": [1, 2, 2, 0, 0, 0]}]),
        "stuff_val2017": coco(names[:1], [CROWD], [{"id": 1, "name": "sky"}]),
        "panoptic_val2017": coco(
            names[:1], [{"image_id": 1, "file_name": "1.png", "segments_info": [segment]}]
        ),
        "image_info_test2017": coco(names[:1]),
        "image_info_test-dev2017": coco(names[:1]),
    }
    files = pictures("train2017/1.jpg train2017/2.jpg val2017/1.jpg test2017/1.jpg")
    files |= pictures("annotations/panoptic_val2017/1.png")
    files |= {f"annotations/{name}.json": content for name, content in annotations.items()}
    found = import_data(make(tmp_path / "in", files), tmp_path / "out", workers=1)
    reader = granular.open(tmp_path / "out", granular.decoders | {"image": bytes, "mask": bytes})
    assert (found.format, found.skipped, len(reader)) == ("coco", [], 5)
    rows = {(row["split"], row["image_id"]): row for row in reader}
    assert all(row["image"] == files[row["path"]] and row["width"] == 4 for row in reader)
    one, two, val = rows["train2017", 1], rows["train2017", 2], rows["val2017", 1]
    assert one["bbox"].tolist() == [[1.5, 2, 3, 4]] * 2 and one["iscrowd"].tolist() == [0, 1]
    assert one["annotation_id"].tolist() == [7, 900100000001]
    assert (one["segmentation"], two["segmentation"]) == ([POLYGON, RLE], [])
    assert (one["captions"], two["captions"], val["captions"]) == ([], ["A car. "], None)
    assert one["keypoints"].tolist() == [[[1, 2, 2], [0, 0, 0]]]
    assert (two["bbox"].shape, two["keypoints"].shape) == ((0, 4), (0, 2, 3))
    assert (val["path"], val["bbox"].shape) == ("val2017/1.jpg", (0, 4))
    assert val["panoptic_mask"] == files["annotations/panoptic_val2017/1.png"]
    assert (val["panoptic_id"].tolist(), val["stuff_segmentation"]) == ([5], [RLE])
    assert rows["test-dev2017", 1]["path"] == "test2017/1.jpg"
    assert rows["test2017", 1]["bbox"] is None
    classes = reader.attrs["class_names"]
    assert [classes["category_id"][n] for n in one["category_id"]] == ["car", "person"]
    assert classes["stuff_category_id"][1] == "sky"
    assert reader.attrs["annotations/instances_val2017.json"]["categories"] == CATEGORIES
    with granular.Loader(granular.open(tmp_path / "out"), 5) as loader:
        assert [len(boxes) for boxes in next(loader)["bbox"] if boxes is not None] == [2, 0, 0]
    with granular.Loader(granular.open(tmp_path / "out"), 2, ragged=["bbox"]) as loader:
        assert next(loader)["bbox"].shapes.tolist() == [[2, 4], [0, 4]]


@pytest.mark.parametrize(
    ("tables", "images", "name", "splits"),
    [
        ("train/_annotations.coco valid/_annotations.coco", "train valid", "a.jpg", "train valid"),
        ("train val", "images/train images/val", "a.jpg", "train val"),
        (
            "a/annotations/instances_x b/annotations/instances_x",
            "a/images b/images",
            "a.jpg",
            "x x",
        ),
        ("result", "images", "images\\a.jpg", ""),
        ("labels/all", "images", "../images/a.jpg", ""),
    ],
)
def test_images_are_found(load, make, pictures, tmp_path, tables, images, name, splits):
    paths = [f"{folder}/a.jpg" for folder in images.split()]
    files = pictures(" ".join(paths)) | {"README.roboflow.txt": b"Exported."}
    for number, table in enumerate(tables.split()):
        files[f"{table}.json"] = coco([name], [BOX | {"id": number}])
    columns = load(make(tmp_path / "in", files))[1][:]
    assert (columns["path"], columns.get("split", [])) == (paths, splits.split())
    assert [ids[0] for ids in columns["annotation_id"]] == list(range(len(paths)))


def test_fields_of_any_form_are_kept(load, make, pictures, tmp_path):
    annotations = [
        BOX | {"id": "a", "attributes": {"occluded": True}},
        BOX | {"id": "b", "area": None},
    ]
    images = [{"id": 1, "file_name": "a.jpg", "path": "/mine"}]
    text = json.dumps({"annotations": annotations, "images": images}, indent=2)
    row = load(make(tmp_path / "in", pictures("a.jpg") | {"x.json": text.encode()}))[1][0]
    assert (row["annotation_id"], row["area"]) == (["a", "b"], [12, None])
    assert (row["attributes"], row["path_2"]) == ([{"occluded": True}, None], "/mine")


@pytest.mark.parametrize(
    ("more", "message", "flag"),
    [
        ({"val/b.jpg": b"x"}, "val/b.jpg would be left out", "skip_unused"),
        ({"train.json": coco(["c.jpg"], [])}, "train.json .* none of its images", "skip_unused"),
        ({"val.json": coco(["a.jpg", "c.jpg"], [])}, "'c.jpg', which is not among", "skip_broken"),
        ({"val.json": coco(["a.jpg", "../outside.jpg"], [])}, "not among", "skip_broken"),
        ({"val.json": coco(["a.jpg"], [BOX | {"image_id": 9}])}, "the id 9", "skip_broken"),
        ({"val.json": coco(["a.jpg"], [BOX | {"bbox": ["1"] * 4}])}, "its bbox", "skip_broken"),
        ({"train.json": coco(["a.jpg"], [])}, "fits the annotations of both", None),
        ({"old_val.json": coco(["a.jpg"], [])}, "both give the instances", None),
        ({"x.json": coco(["a.jpg"], [], [{"id": 3, "name": "bus"}])}, "3 is 'bus'", None),
        ({"val.json": coco(["a.jpg"], [BOX])[:-9]}, "val.json: cannot read it", None),
        ({"val_2/a.jpg": b"x", "val_3/a.jpg": b"x", "x.json": coco(["a.jpg"])}, "may be", None),
    ],
)
def test_nothing_is_dropped_or_guessed(load, make, pictures, tmp_path, more, message, flag):
    make(tmp_path, pictures("outside.jpg"))
    source = make(tmp_path / "in", pictures("val/a.jpg") | {"val.json": coco(["a.jpg"], [])} | more)
    with pytest.raises(ValueError, match=message):
        load(source)
    if flag:
        found, reader = load(source, **{flag: True})
        assert (reader[:]["path"], found.skipped_count) == (["val/a.jpg"], 1)


def test_one_file_can_be_chosen_or_read_as_a_table(load, make, pictures, tmp_path):
    files = pictures("val/a.jpg") | dict.fromkeys(["a.json", "b.json"], coco(["a.jpg"], [BOX]))
    source = make(tmp_path / "in", files)
    assert import_data([source / "a.json", source / "val"], tmp_path / "out").format == "coco"
    assert load(source / "a.json", field="annotations")[1][0]["id"] == 7


def test_another_split_can_be_appended(make, pictures, tmp_path):
    for split, annotations in ("val", [BOX]), ("train", [BOX, BOX]), ("test", []):
        files = pictures(f"{split}/a.jpg") | {f"{split}.json": coco(["a.jpg"], annotations)}
        import_data(make(tmp_path / "in", files), tmp_path / "out", append=True)
    columns = granular.open(tmp_path / "out")[:]
    assert columns["split"] == ["val", "train", "test"]
    assert [boxes.shape for boxes in columns["bbox"]] == [(1, 4), (2, 4), (0, 4)]


@pytest.mark.parametrize(
    ("turn", "size", "choice", "is_turned"),
    [
        (6, (16, 8), None, False),
        (6, (8, 16), None, True),
        (6, (8, 16), "ignore", True),
        (3, (16, 8), None, None),
        (8, (None, None), None, None),
        (3, (16, 8), "ignore", False),
        (3, (16, 8), "apply", True),
    ],
)
def test_photos_decode_as_they_were_annotated(load, make, tmp_path, turn, size, choice, is_turned):
    pytest.importorskip("granular_codecs")
    pillow = pytest.importorskip("PIL.Image")
    image, exif = pillow.linear_gradient("L").resize((16, 8)), pillow.Exif()
    image.save(plain := io.BytesIO(), "JPEG")
    exif[0x0112] = turn
    image.save(photo := io.BytesIO(), "JPEG", exif=exif)
    record = {"id": 1, "file_name": "a.jpg", "width": size[0], "height": size[1]}
    table = json.dumps({"images": [record], "annotations": [BOX]}).encode()
    source = make(tmp_path / "in", {"a.jpg": photo.getvalue(), "x.json": table})
    if is_turned is None:
        with pytest.raises(ValueError, match=r"a\.jpg.*--orientation apply"):
            load(source)
        return
    import_data(source, tmp_path / "turned", workers=0, orientation=choice)
    expected = granular.decoders["image"]((photo if is_turned else plain).getvalue())
    assert granular.open(tmp_path / "turned")[0]["image"].tolist() == expected.tolist()
