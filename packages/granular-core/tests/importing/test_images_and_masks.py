"""Folders of unlike images load, and masks get their type and their image."""

import io
import json

import numpy as np
import pytest

import granular
from granular import preview
from granular.tools import import_data

pytest.importorskip("granular_codecs")
Image = pytest.importorskip("PIL.Image")

NUMBERS = np.array([[0, 1, 2], [3, 4, 255]], np.uint8)


def saved(image, format="PNG"):
    image.save(file := io.BytesIO(), format)
    return file.getvalue()


def plain(mode, value, format="PNG"):
    return saved(Image.new(mode, (3, 2), value), format)


def palette(numbers=NUMBERS):
    image = Image.fromarray(numbers)
    image.putpalette([value for at in range(256) for value in (at, 255 - at, 7)])
    return saved(image)


@pytest.fixture
def imported(make, tmp_path):
    def imported(files, **options):
        import_data(make(tmp_path / "in", files), tmp_path / "out", workers=0, **options)
        return granular.open(tmp_path / "out")

    return imported


def corners(reader, key="image"):
    return next(granular.Loader(reader, len(reader)))[key][:, 0, 0].tolist()


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([plain("L", 9), plain("L", 8, "JPEG")], [9, 8]),
        ([plain("L", 9, "JPEG"), plain("RGB", (0, 0, 0), "JPEG")], [[9, 9, 9], [0, 0, 0]]),
        ([plain("1", 1), palette()], [[255, 255, 255], [0, 255, 7]]),
        ([plain("L", 9), plain("RGBA", (1, 2, 3, 4))], [[9, 9, 9, 255], [1, 2, 3, 4]]),
        ([plain("L", 9), plain("RGBA", (1, 2, 3, 255))], [[9, 9, 9], [1, 2, 3]]),
        ([plain("I;16", 300), plain("RGB", (1, 2, 255))], [[300] * 3, [257, 514, 65535]]),
    ],
)
@pytest.mark.parametrize("append", [False, True])
def test_unlike_images_load_and_lose_nothing(imported, files, expected, append):
    if append:
        imported({"0.png": files[0]})
    reader = imported({f"{at}.png": file for at, file in enumerate(files)}, append=append)
    assert corners(reader) == expected
    assert reader.records([0, 1], "image") == files
    assert ("decode_options" in reader.attrs) == (expected != [9, 8])


def test_an_append_never_narrows_the_mode(imported):
    imported({"a.png": plain("LA", (9, 1)), "b.png": plain("RGB", (1, 2, 3))})
    assert corners(imported({"c.png": plain("L", 5)}, append=True))[0] == [9, 9, 9, 1]
    reader = imported({"d.tif": plain("F", 0.5, "TIFF")}, append=True)
    assert reader[3]["image"][0, 0] == 0.5  # No mode holds it.


@pytest.mark.parametrize(
    ("image", "masks"),
    [
        ("images/train/a.jpg", {"mask": "annotations/train/a.png"}),
        ("train/a.jpg", {"mask": "train_masks/a_mask.gif"}),
        ("images/a.jpg", {"mask": "annotations/trimaps/a.png"}),
        ("a.jpg", {"mask": "a.seg.png"}),
        ("rgb/a.jpg", {"mask": "label/a.png", "depth": "depth/a.png"}),
        (
            "VOC/JPEGImages/a.jpg",
            {
                "segmentation_class": "VOC/SegmentationClass/a.png",
                "segmentation_object": "VOC/SegmentationObject/a.png",
            },
        ),
    ],
)
def test_masks_pair_up_with_their_images(imported, image, masks):
    photo = plain("RGB", 0, "JPEG")
    files = {image: photo, image.replace("a.jpg", "b.jpg"): photo}
    reader = imported(files | dict.fromkeys(masks.values(), palette()))
    assert [point["path"] for point in reader] == list(files)
    assert "label" not in reader.spec
    for key in masks:
        assert reader.spec[key] == ("image?" if key == "depth" else "mask?")
        assert key == "depth" or np.array_equal(reader[0][key], NUMBERS)
        assert reader[1][key] is None


@pytest.mark.parametrize(
    "names",
    [
        ["images/a.jpg", "images/a.png", "masks/a.png"],
        ["images/a.jpg", "masks/a.png", "masks/a_mask.png"],
        ["images/a.jpg", "masks/b.png"],
        ["masks/1.png", "faces/1.png"],
    ],
)
def test_a_mask_in_doubt_stops_the_import(imported, names):
    with pytest.raises(ValueError, match=r"masks/.*mask_file_name"):
        imported(dict.fromkeys(names, palette()))


def test_classes_named_like_masks_stay_classes(imported):
    reader = imported(dict.fromkeys(["with_mask/1.png", "without_mask/1.png"], palette()))
    assert reader.attrs["class_names"]["label"] == ["with_mask", "without_mask"]


def test_masks_can_be_appended_only_with_their_images(imported):
    imported(dict.fromkeys(["images/a.png", "masks/a.png", "images/b.png"], palette()))
    reader = imported(dict.fromkeys(["images/c.png", "masks/c.png"], palette()), append=True)
    assert np.array_equal(reader[2]["mask"], NUMBERS)
    with pytest.raises(ValueError, match=r"masks/b\.png is a new mask"):
        imported({"masks/b.png": palette(NUMBERS + 1)}, append=True)


def test_unlike_masks_load_as_numbers(imported):
    masks = [palette(NUMBERS + 3), plain("RGB", (255, 255, 255)), plain("1", 1), plain("I;16", 300)]
    files = {f"masks/{at}.png": mask for at, mask in enumerate(masks)}
    reader = imported(files | {f"images/{at}.png": palette() for at in range(4)})
    assert corners(reader, "mask") == [3, 255, 1, 300]


def test_members_of_a_tar_are_masks_by_name(load, pack, tmp_path):
    members = [(f"a.{name}.png", palette()) for name in ("labelIds", "masked", "seg")]
    spec = load(pack(tmp_path / "a.tar", members), key_dot="first")[0].spec
    assert list(spec.values())[1:] == ["mask", "image", "mask"]


def test_hugging_face_columns_are_masks_by_name(datasets, tmp_path):
    cell = [{"bytes": palette(), "path": None}]
    features = datasets.Features(image=datasets.Image(), annotation=datasets.Image())
    table = datasets.Dataset.from_dict({"image": cell, "annotation": cell}, features)
    found = import_data(table, tmp_path / "a", workers=0)
    assert found.spec == {"image": "image", "annotation": "mask"}
    chosen = import_data(table, tmp_path / "b", workers=0, types={"annotation": "image"})
    assert chosen.spec["annotation"] == "image"
    granular.tools.export(tmp_path / "b", tmp_path / "b.parquet")
    assert import_data(tmp_path / "b.parquet", tmp_path / "c", workers=0).spec == chosen.spec


def test_coco_gets_its_maps_of_stuff(imported):
    content = {"images": [{"id": 1, "file_name": "1.jpg"}], "annotations": []}
    reader = imported(
        {
            "annotations/stuff_val2017.json": json.dumps(content).encode(),
            "annotations/stuff_val2017_pixelmaps/1.png": palette(),
            "val2017/1.jpg": plain("RGB", 0, "JPEG"),
        }
    )
    assert np.array_equal(reader[0]["stuff_mask"], NUMBERS)


def test_a_preview_gives_each_class_a_bright_colour(imported):
    reader = imported({"a.png": saved(Image.fromarray(NUMBERS))}, types={"image": "mask"})
    with reader.stored("image") as stored:
        value = stored.find(0, "image")
        assert preview.describe_value(value)["convert"]
        colours = granular.decoders["png"](preview.convert_media(value))
    assert colours[0].tolist() == [[0, 0, 0], [128, 0, 0], [0, 128, 0]]
    assert colours[1, 2].tolist() == [224, 224, 192]
