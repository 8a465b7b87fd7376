import pytest

from wsod_fss.annotations.readers import read_annotations
from wsod_fss.errors import InputError

TEMPLATE = """<?xml version="1.0" encoding="{}"?>
<annotation><filename>old.jpg</filename><size><width>64</width><height>48</height></size>
<object><name>{}</name><difficult>1</difficult>
<bndbox><xmin>9</xmin><ymin>11</ymin><xmax>32</xmax><ymax>30</ymax></bndbox></object></annotation>"""


@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        ("gb2312", "蟹"),
        ("GBK", "鷗"),
        ("Shift_JIS", "カニ"),
        ("EUC-KR", "게"),
        ("windows-1251", "краб"),
        ("UTF-16", "möwe"),
    ],
)
def test_declared_encodings(write_file, encoding, name):
    path = write_file("a.xml", TEMPLATE.format(encoding, name).encode(encoding))
    [image] = read_annotations(path).images
    [instance] = image.objects
    assert (image.name_candidates, image.size) == (["a", "old.jpg"], (48, 64))
    assert (instance.name, instance.is_difficult) == (name, True)
    assert instance.get_box(image.size) == (8, 10, 32, 30)


def test_bytes_that_contradict_the_declaration_are_rejected(write_file):
    with pytest.raises(InputError, match=r"a\.xml: malformed XML.*UTF-8"):
        read_annotations(write_file("a.xml", TEMPLATE.format("utf-8", "螃蟹").encode("gbk")))


def test_external_entities_are_not_resolved(write_file):
    entity = (
        f'<!DOCTYPE annotation [<!ENTITY e SYSTEM "{write_file("name.txt", "crab").as_uri()}">]>'
    )
    path = write_file(
        "a.xml", entity + "<annotation><object><name>&e;</name></object></annotation>"
    )
    with pytest.raises(InputError, match="no <name>"):
        read_annotations(path)
