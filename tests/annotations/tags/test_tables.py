import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook

from wsod_fss.annotations.tags.reader import read_tags
from wsod_fss.errors import InputError

NAMES = A, B, C = ["000005.jpg", "IMG_0031.jpg", "trip/café.png"]
EXPECTED = (["cat", "dog"], NAMES, [[1, 1], [0, 1], [0, 0]])


def get_contents(table):
    return table.classes, [image.name for image in table.images], table.tags.tolist()


def quote_json(value):
    return '"' + json.dumps(value).replace('"', '""') + '"'


@pytest.mark.parametrize(
    "text",
    [
        f'photo,tags\n{A},"cat, dog"\n{B},dog\n{C},\n',
        f"\ufeffFile name;Labels\r\n{A};Dog,cat \r\n;\r\n{B};dog\r\n{C};none",
        f"photo\ttags\r\n{A}\tcat;dog\r\n{B}\tdog\r\n{C}\t\r\n".encode("utf-16"),
        f"sep=;\nphoto;tags\n{A};cat|dog\n{B};dog\n{C};-",
        f"```csv\nimage,tags\n{A},cat;dog.\n{B},\uff44\uff4f\uff47;dog\n{C},\n```",
        f"{A}\tcat;dog\n{B}\tdog\n{C}",
        f"{A},cat,dog\n{B},dog\n{C}",
        f"{A} cat dog\n{B} dog\n{C}",
        f"photo,tags\n{A},cat,dog\n{B},dog\n{C}",
        f"photo,tag\n{A},cat\n{B},dog\n{A},dog\n{C},",
        f"tag 1,tag 2,image,notes\ncat,dog,{A},blurred\n,dog,{B},\n,,{C},",
        f"image,tag1,tag2\n{A},cat,dog\n{B},dog,NA\n{C},none,NA",
        f"My images,,\nExported,2024-01-05,\n\nphoto,tags\n{A},cat;dog\n{B},dog\n{C},",
        f"Bild,Tiere\n{A},cat;dog\nBild,Tiere\n{B},dog\n{C},",
        f",image,labels\n0,{A},\"['cat', 'dog']\"\n1,{B},['dog']\n2,{C},[]",
        "id,tags\n5,cat;dog\nimg_0031,dog\ncafe\u0301,",
        "path,tags\nC:\\me\\000005.jpg,cat;dog\n./IMG_0031.JPEG,dog\nimages\\trip\\café.png,",
        f"url,tags\n/data/upload/3/3fa91c07-{A},cat;dog\ns3://bucket/{B}?version=2,dog\n"
        "/data/local-files/?d=trip/caf%C3%A9.png,",
        f"image,mask,tags\n{A},{B},cat;dog\n{B},{A},dog\n{C},{A},",
        f"image,tags,favorite,rating\n{A},cat;dog,0,1\n{B},dog,1,5\n{C},no_object,1,3",
        f",cat,dog\n{A},1,1\n{B},0,1\n{C},0,0",
        f"image,animals,reviewed\n{A},cat;dog,0\n{B},dog,1\n{C},,1",
        f"annotation_id,annotator,choice,image,lead_time\n"
        f"0,1,{quote_json({'choices': ['cat', 'dog']})},{A},1\n1,1,dog,{B},2.5\n2,1,,{C},3",
        f"image,label\n{A},{quote_json([{'x': 1, 'rectanglelabels': ['cat', 'dog']}])}\n"
        f"{B},{quote_json(['dog'])}\n{C},",
        f"image,rater,tag\n{A},7,cat\n{A},7,dog\n{A},8,dog;cat\n{B},8,dog\n{C},7,",
        f"photo,dog,Cat,cat ,width\n{A},1,1,,640\n{B},1.0,0,0,640\n{C},0,,0.0,480\nTotal,2,1,,",
        f"photo;cat;dog\n{A};1,00E+00;1e0\n{B};0,0;\uff11\n{C};0e0;-0",
        f"photo,cat,dog\n{A},TRUE,yes\n{B},FALSE,Yes\n{C},false,no",
        f"Bild;cat;dog\n{A};WAHR;VRAI\n{B};FALSCH;VRAI\n{C};FALSCH;FAUX",
        f"image,cat,dog,None\n{A},1,1,0\n{B},0,1,0\n{C},,,1",
        f"image,cat,dog,Patient ID,age,site\n{A},1,1,0,40,bay\n{B},0,1,1,41,bay\n{C},0,0,1,9,reef",
        f"photo,tag,present\n{A},cat,1\n{A},dog,1\n{B},dog,1\n{B},cat,0\n{C},dog,0",
    ],
)
def test_equivalent_tables_give_the_same_tags(read_csv, text):
    table = read_csv(text)
    assert get_contents(table) == EXPECTED and table.tags.dtype == "int8"


@pytest.mark.parametrize(
    ("text", "message", "options"),
    [
        (
            f"image,Findings,Follow-up #\n{A},cat|dog,0\n{B},dog,1\n{C},No Finding,1",
            '--tag-column.*"Findings", "Follow-up #"',
            {"tag_column": "findings"},
        ),
        (
            f"image,category,cat,dog\n{A},pets,1,1\n{B},pets,0,1\n{C},wild,0,0",
            '--tag-column.*"category", "cat", "dog"',
            {"tag_column": ["cat", "dog"]},
        ),
        (
            f"image,label,category\n{A},cat;dog,pets\n{B},dog,pets\n{C},,wild",
            "several columns.*--tag-column",
            {"tag_column": 2},
        ),
        (
            f"TRAIN,{A},cat,0.1\nTRAIN,{A},dog,0.2\nTEST,{B},dog,0.1\nTEST,{C},,",
            "no header.*--tag-column",
            {"tag_column": "3"},
        ),
        (
            f"before,after,tags\n{C},{A},cat;dog\n{A},{B},dog\n{B},{C},",
            "'before'.*'after'.*--image-column",
            {"image_column": "After"},
        ),
        (
            f"before,after,tags\n{C},{A},cat;dog\n{A},{B},dog\n{B},{C},",
            "--image-column",
            {"image_column": 2},
        ),
        (
            f"image,tags\n{A},cat;dog\n{B},dog\n{C},Background",
            '--negative-tag "background"',
            {"negative_tag": "background"},
        ),
        (
            f"image,cat,dog,Empty\n{A},1,1,0\n{B},0,1,0\n{C},0,0,1",
            '--negative-tag "empty"',
            {"negative_tag": ["empty"]},
        ),
        (
            f"Camera 1,cat,dog\n{A},1,1\n{B},0,1\n{C},0,0",
            'row 1: image "Camera 1" not found',
            {"image_column": "camera 1"},
        ),
        (
            f"image,tags\n{A},cat;dog\ndeleted.jpg,cow\n{B},dog\n{C},",
            'row 3: image "deleted.jpg" not found.*--skip-missing',
            {"skip_missing": True},
        ),
    ],
)
def test_the_error_names_the_option_that_resolves_it(read_csv, text, message, options):
    with pytest.raises(InputError, match=message):
        read_csv(text)
    assert get_contents(read_csv(text, **options)) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"photo,tags\n{A},cat\nIMG_031.jpg,dog", 'row 3: image "IMG_031.jpg".*"IMG_0031.jpg"'),
        (f"000004,cat\n{B},dog", 'row 1: image "000004" not found'),
        (f"photo,tags\nmissing,cat\n{B},dog", 'row 2: image "missing" not found'),
        (f"Bild,Tier\nmissing,dog\n{B},dog", 'row 2: image "missing" not found'),
        ("photo,tags\nother/café.png,cat", "row 2: image .* not found"),
        (f"photo,tags\ntrain/{A},cat\nval/{A},dog", "row 3: .* both match"),
        (f"photo,tags\n{A},cat\n,dog", "row 3: the image name is empty"),
        (f"photo,tags\n{A},cat\n{A},", "row 2 and row 3 give different tags"),
        (f"photo,annotator,tag\n{A},7,cat\n{A},8,dog", "row 2 and row 3 give different tags"),
        (f"photo,cat\n{A},1\n{B},1\n{A},0", "row 2 and row 4 give different tags"),
        (f"photo,tag,present\n{A},cat,1\n{A},cat,0", "row 2 and row 3 give different tags"),
        (f"photo,tag,visible\n{A},cat,1\n{B},cat,0", "several columns"),
        (f"photo,cat\n{A},1\n{B},-1", "row 3, column \"cat\": '-1' is not 1"),
        (f"photo,cat\n{A},1\n{B},0\n{C},maybe", 'row 4, column "cat"'),
        (f"photo,cat\n{A},1\n{B},x", 'row 3, column "cat"'),
        (f"photo,cat\n{A},3\n{B},2\n{C},0", "row 2, column \"cat\": '3'"),
        (f"photo,label\n{A},{quote_json({'x': 1})}", 'row 2, column "label": .* is JSON'),
        ('photo,tags\n"two\nlines.jpg",cat', 'image "two lines.jpg"'),
        (f"photo,label\n{A},1\n{B},0", "no column holds class names"),
        (f"photo,annotator\n{A},1\n{B},0", "no column holds class names"),
        (f"{A},1,0\n{B},0,1", "no header"),
        (f"photo,cat,\n{A},1,0", "column 3 has no title"),
        (f"photo,animal,habitat\n{A},cat,home", "several columns"),
        (f'photo,tags\n{A},"cat\n{B},dog', "row 2: invalid CSV"),
        (f"photo,tags\n{C},cat".encode("cp1252"), "line 2: not UTF-8"),
        (f"photo,tags\n{A},none", "no image has a tag"),
        (f"photo,tags\n{A},{';'.join(map(str, range(2001)))}", "over 2000 classes"),
        ("photo,tags\n", "no row names an image"),
        ("", "empty"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_invalid_tables_are_refused(read_csv, text, message):
    with pytest.raises(InputError, match=rf"tags\.csv.*{message}"):
        read_csv(text)


@pytest.mark.parametrize("option", ["image_column", "tag_column"])
def test_a_nonexistent_column_is_refused(read_csv, option):
    with pytest.raises(InputError, match='no column "other"'):
        read_csv(f"image,tags\n{A},cat", **{option: "other"})


def test_unknown_states(read_csv):
    table = read_csv(f"photo,cat,dog\n{A},1,\n{B},NA,0\n{C},,#N/A\n")
    assert table.tags.tolist() == [[1, -1], [-1, 0], [-1, -1]]
    table = read_csv(f"photo,tags\n{A},cat\n{B},NA\n{C},dog")
    assert table.tags.tolist() == [[1, 0], [-1, -1], [0, 1]]
    table = read_csv(f"photo,tags\n{A},cat\n{B},dog\n", unlisted="unknown")
    assert table.tags.tolist() == [[1, -1], [-1, 1]]


def test_numeric_classes_ignore_a_zero_fraction(read_csv):
    table = read_csv(f"photo,label\n{A},1.0\n{B},1\n{C},2")
    assert (table.classes, table.tags.tolist()) == (["1", "2"], [[1, 0], [1, 0], [0, 1]])
    table = read_csv(f"photo,label\n{A},1\n{B},0", tag_column="label", negative_tag="0")
    assert (table.classes, table.tags.tolist()) == (["1"], [[1], [0]])


def test_a_possibly_negative_tag_can_be_kept_as_a_class(read_csv):
    table = read_csv(f"image,tags\n{A},empty\n{B},full", negative_tag="none")
    assert table.classes == ["empty", "full"]


def test_omitted_images_and_columns_are_listed(read_csv):
    columns_note, images_note = read_csv(f"photo,tags,site\n{A},cat,bay\n{C},,bay\n").notes
    assert columns_note.endswith('not read as tags: "site".') and images_note.endswith(f": {B}.")


def test_spaces_separate_only_words_that_also_occur_alone(read_csv):
    assert read_csv(f"photo,tags\n{A},cat dog\n{B},dog\n{C},cat").classes == ["cat", "dog"]
    assert read_csv(f"photo,tags\n{A},hot dog\n{B},dog").classes == ["dog", "hot dog"]
    text = f"photo,tags\n{A},sand crab\n{B},sand gull\n{C},crab gull"
    with pytest.raises(InputError, match="--tag-separator"):
        read_csv(text)
    assert read_csv(text, tag_separator=" ").classes == ["crab", "gull", "sand"]
    assert read_csv(text, tag_separator=";").classes == ["crab gull", "sand crab", "sand gull"]


def test_numbered_images_are_not_confused_with_row_numbers(tmp_path, write_files, read_csv):
    root = write_files(tmp_path / "images", {f"{number}.jpg": "" for number in range(3)})
    table = read_csv(",image_id,cat\n0,2,1\n1,0,0\n2,1,0", root)
    assert table.tags.tolist() == [[0], [0], [1]]


def test_exclude_resolves_ambiguous_names_and_skips_rows(tmp_path, write_files, read_csv):
    root = write_files(tmp_path / "images", dict.fromkeys(["a.jpg", "a.png", "b.png"], ""))
    text = "image,tags\na,cat\na.png,dog\nb,cow"
    with pytest.raises(InputError, match=r'"a" matches "a\.jpg", "a\.png".*--exclude'):
        read_csv(text, root)
    assert get_contents(read_csv(text, root, exclude="*.png")) == (["cat"], ["a.jpg"], [[1]])


@given(
    st.lists(st.sets(st.sampled_from(["cat", "hot dog", "été", "r2d2"])), min_size=3, max_size=3),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.booleans(),
    st.permutations(range(3)),
)
def test_tags_round_trip_in_any_dialect(read_csv, tags, delimiter, quoting, is_wide, order):
    tags = [tags[0] | {"cat"}, *tags[1:]]
    classes = sorted(set().union(*tags))
    expected = [[int(name in row) for name in classes] for row in tags]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting)
    writer.writerow(["image", *(classes if is_wide else ["tags"])])
    for row in order:
        writer.writerow([NAMES[row], *(expected[row] if is_wide else [", ".join(tags[row])])])
    assert get_contents(read_csv(text.getvalue())) == (classes, NAMES, expected)


@given(st.lists(st.sampled_from([A, B, "photo", "tags", "cat", *'01,,;"\n\n \t#[{']), max_size=20))
def test_any_text_is_read_or_refused_in_one_line(read_csv, tokens):
    try:
        table = read_csv("".join(tokens))
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert table.tags.shape == (len(table.images), len(table.classes))


def test_the_one_sheet_that_lists_images_is_read(image_directory, tmp_path):
    workbook, path = Workbook(), tmp_path / "tags.xlsx"
    workbook.active.append(["Instructions"])
    sheet = workbook.create_sheet("Tags")
    for row in (["Pets"], [], ["id", "cat", "dog"], [5, True, 1.0], [B, 0, 1], [C, "0", False]):
        sheet.append([None, *row])
    workbook.save(path)
    assert get_contents(read_tags(image_directory, path)) == EXPECTED
    workbook.copy_worksheet(sheet)
    workbook.save(path)
    with pytest.raises(InputError, match="all list images"):
        read_tags(image_directory, path)


@pytest.mark.parametrize(
    ("rows", "ranges"),
    [
        ([["image", "tag"], [A, "cat"], [None, "dog"], [B], [C]], ["A2:A3", "B3:B4"]),
        (
            [["Pets"], ["Bild", "cat", "dog"], [A, 1], [B, 0, 1], [C, 0]],
            ["A1:C1", "B3:C3", "B5:C5"],
        ),
    ],
)
def test_a_merged_value_applies_to_every_cell(image_directory, tmp_path, rows, ranges):
    workbook = Workbook()
    for row in rows:
        workbook.active.append(row)
    for cell_range in ranges:
        workbook.active.merge_cells(cell_range)
    workbook.save(tmp_path / "tags.xlsx")
    assert get_contents(read_tags(image_directory, tmp_path / "tags.xlsx")) == EXPECTED
