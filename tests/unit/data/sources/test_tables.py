import gzip
import tracemalloc
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from pneumo.data.sources import label_tables
from pneumo.data.sources.label_tables import convert_dataframe
from pneumo.data.sources.tables import list_table_images
from pneumo.utils.errors import PneumoError
from source_factory import get_rows, make_source_config, read_listing

BOXES = "path,label,x,y,width,height\n"


@pytest.fixture
def read_table(tmp_path):
    def write_and_read(text, encoding="utf-8", **changes):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        return read_listing(tmp_path / "labels.csv", **changes)

    return write_and_read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "path,label,patient\nx/ä.png,1,8\nx/a.png,0,7\n",
        "sep=;\r\nPath;LABEL;Patient ID\r\n\r\nx\\a.png;0;7\r\n;;\r\nx\\ä.png;1,0;8\r\n",
        'Ward list\n\nlabel\tpath\tpatient\tnote\n 0 \t./x/a.png\t7.0\t"a, b"\n1\tx/ä.png\t8\n',
        'image_path , class , "Patient\nID" , note\r"x/a.png" , 0 , 7 , "one, two,\nthree"\rx/ä.png,1,8,5" wide',
        "path|label|patient\nx/a.png|0|7\npath|label|patient\nx/ä.png|1|8\nx/a.png|0|7\n",
    ],
)
def test_csv_dialects_are_detected(read_table, text, encoding):
    assert get_rows(read_table(text, encoding), "path", "label", "patient") == [
        ["x/a.png", "0", "7"],
        ["x/ä.png", "1", "8"],
    ]


@pytest.mark.parametrize("repeat_count", [1, 200])
@pytest.mark.parametrize(
    ("encoding", "sites"),
    [
        ("cp1251", ["Москва", "Казань", "Омск", "Уфа", "Київ", "ГКБ №1"]),
        ("cp1252", ["Zürich", "Genève", "São Paulo", "Tromsø", "Århus", "Coruña", "Città", "à droite", "µGy"]),
        ("utf-8", ["Уфа", "Köln", "北京", "Łódź"]),
        ("utf-16", ["Уфа", "Köln", "北京", "north"]),
    ],
)
def test_text_is_decoded_however_few_rows_are_not_ascii(read_table, encoding, sites, repeat_count):
    ascii_rows = "".join(f"images/{index}.png,NORMAL,north\n" for index in range(repeat_count))
    for site in sites:
        assert read_table(f"path,label,site\n{ascii_rows}z.png,NORMAL,{site}\n", encoding).table.site.iloc[-1] == site


def test_truncated_utf16_is_rejected(tmp_path):
    (tmp_path / "labels.csv").write_bytes("path,label\na.png,0\n".encode("utf-16")[:-1])
    with pytest.raises(PneumoError, match="not a table in UTF-8, UTF-16"):
        read_listing(tmp_path / "labels.csv")


def test_workbook_uses_worksheet_with_known_columns(tmp_path):
    table = pd.DataFrame({"File": ["a.png", "b.png"], "Result": [0, 1], "MRN": ["007", 8], "Age": [1.5, None]})
    with pd.ExcelWriter(tmp_path / "labels.xlsx") as workbook:
        pd.DataFrame({"About": ["this study"]}).to_excel(workbook, sheet_name="Cover")
        table.to_excel(workbook, sheet_name="Data", startrow=2, startcol=1, index=False)
    listing = read_listing(tmp_path / "labels.xlsx", columns={"label": "result", "patient": "MRN"})
    assert get_rows(listing, "path", "label", "patient") == [["a.png", "0", "007"], ["b.png", "1", "8"]]
    assert listing.table.age[0] == 1.5
    assert listing.warnings == ["Only the worksheet Data of labels.xlsx is read, not Cover."]
    with pytest.raises(PneumoError, match="row 5: the label is empty"):
        read_listing(tmp_path / "labels.xlsx", columns={"label": "Age"})
    (tmp_path / "labels.xlsx").write_text("path,label")
    with pytest.raises(PneumoError, match="not a readable Excel workbook"):
        read_listing(tmp_path / "labels.xlsx")


def test_dataframe_is_read_as_label_table(tmp_path):
    dataframe = pd.DataFrame(
        {"path": [Path("b.png"), "a.png"], "label": [1.0, 0.0], "patient": [7, None]}, index=[3, 3]
    )
    listing = list_table_images(convert_dataframe(dataframe), tmp_path.resolve(), make_source_config(), False)
    assert get_rows(listing, "path", "label", "patient") == [["a.png", "0", ""], ["b.png", "1", "7"]]
    assert (listing.root, listing.is_label_table, listing.table.index.tolist()) == (tmp_path.resolve(), True, [0, 1])


@pytest.mark.parametrize("name", ["split", "Subset", "set", "partition"])
def test_split_column_is_detected_by_name(read_table, name):
    assert read_table(f"path,label,{name}\na,0,Testing\nb,1,\n").table.split.tolist() == ["test", ""]


def test_canonical_column_names_take_precedence(read_table):
    listing = read_table("image,class,path,label,set,Hospital\n1,x,a.png,0,A,North\n2,y,b.png,1,B,north\n")
    assert get_rows(listing, "path", "label", "split", "site") == [
        ["a.png", "0", "", "North"],
        ["b.png", "1", "", "North"],
    ]
    assert listing.details[0] == "Columns used: path, label, Hospital as site. Ignored: image, class, set."
    assert listing.details[1].startswith("The path comes from path, not image")
    assert read_table("path,label,site\na,0,chest\n", columns={"site": ""}).table.site[0] == ""


def test_view_sex_and_age_are_parsed(read_table):
    text = "path,label,view,gender,age\na,0,ap,female,058Y\nb,0,LL,M,018M\nc,1,n/a,NA,412\nd,1,oblique,O,-1\n"
    listing = read_table(text, laterals="keep")
    assert get_rows(listing, "view", "sex") == [["AP", "F"], ["LATERAL", "M"], ["", ""], ["OBLIQUE", "O"]]
    np.testing.assert_array_equal(listing.table.age, [58, 1.5, np.nan, np.nan])
    assert "2 images: '412' in line 4" in listing.details[-1]
    assert read_table(text).table.path.tolist() == ["a", "c", "d"]
    assert read_table(text).warnings == ["Excluded: 1 image in lateral view (data.laterals=keep keeps them)."]


def test_labels_are_mapped_once(read_table):
    listing = read_table("path,label\na,1\nb,2\nc,NA\n", labels={"1": "2", "2": "1", "na": None})
    assert get_rows(listing, "path", "label") == [["a", "2"], ["b", "1"]]


def test_minus_one_is_uncertain_only_with_zero_and_one(read_table):
    assert read_table("path,label\na,1\nb,0\nc,-1.0\n").table.label.tolist() == ["PNEUMONIA", "NORMAL"]
    assert read_table("path,label\na,1\nc,-1\n").table.label.tolist() == ["1", "-1"]


def test_boxes_are_merged_and_need_no_label(read_table):
    text = "path,class,x,y,width,height\nb,,,,,\na,spot,1,2,3,4\na,spot,5,6,7.5,8\nc,,0,0,0,0\n"
    assert get_rows(read_table(text, with_masks=True), "label", "boxes") == [
        ["", [(1, 2, 3, 4), (5, 6, 7.5, 8)]],
        *[["", []]] * 2,
    ]


@pytest.mark.parametrize(
    ("text", "x"),
    [
        (BOXES + 'a,1,"1,264",2.5,3,4', 1264),
        (BOXES + 'a,1,"1,264.5",2,3,4', 1264.5),
        (BOXES + "a,1,1.264,2,3,4", 1.264),
        (BOXES + "a,1,1 264,2,3,4", 1264),
        (BOXES.replace(",", ";") + "a;1;1,264;2,5;3;4", 1.264),
        (BOXES.replace(",", ";") + "a;1;1.264;2,5;3;4", 1264),
        (BOXES.replace(",", ";") + "a;1;210,125;2;3;4", 210.125),
    ],
)
def test_decimal_and_thousands_separators_are_parsed(read_table, text, x):
    assert read_table(text).table.boxes[0][0][0] == x


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\na.png,\n", "line 2: the label is empty"),
        ("path,label\na.png,0\nb.png,NA\n", "line 3: the label 'NA' is not a class"),
        ("path,label\n,0\n", "line 2: the path is empty"),
        ("path,label\na.png,0\na.png,1\n", "line 3: a.png is listed earlier with another label"),
        ("path,label,subset\na.png,0,test\nb.png,0,dev\n", "line 3: the split 'dev'"),
        ("path,label\na.png,0,1\n", "line 2: more cells"),
        ("path,label,Label\na.png,0,1\n", "two columns are named label"),
        ("A list\nname,finding\na.png,0\n", r"no column for the path; its columns are name, finding.*columns\.path="),
        ("path,x,y,width,height\na.png,1,2,3,4\n", "no column for the label"),
        ("path,label\n", "no rows"),
        ("", "not a table"),
        ("path,label,view\na.png,0,lateral\n", "no image .* remains.*laterals=keep"),
        ('path,label,note\na.png,0,ok\nb.png,1,"ground glass\nc.png,0,ok\n', "line 3: a quotation mark"),
        ('path,label,note\na.png,0,"ground glass\nb.png,1,nodule of 1"\nc.png,0,\n', "line 2: a quotation mark"),
        (BOXES + 'a,1,"1,264",2,3,4', "line 2: the x '1,264' may be 1264 or a decimal"),
        ("p0 a.png negative north\np1 b.png positive north\n", "header row is missing"),
        ("x/a.JPG,0\nx/b.JPG,1\n", "header row is missing"),
        (BOXES + "a,1,10,20,30,40\nb,1,0.3,0.4,0.2,0.25", "line 3: the box has values from 0 to 1"),
        (BOXES + "a,1,0,0,1,1", "line 2: the box has values from 0 to 1"),
        ("path,label,xmin,ymin,xmax,ymax\na,1,0.1,0.2,0.5,1", "line 2: the box has values from 0 to 1"),
        (BOXES + "a,1,1,2,3,", "line 2: the box is not four numbers"),
        (BOXES + "a,1,1,2,3,inf", "line 2: the height 'inf' is not a number"),
    ],
)
def test_invalid_csv_reports_cause(read_table, text, message):
    with pytest.raises(PneumoError, match=message):
        read_table(text)


def test_configured_column_must_exist(read_table):
    with pytest.raises(PneumoError, match="no column 'MRN' for the patient; its columns are path, label"):
        read_table("path,label\na,0\n", columns={"patient": "MRN"})


def test_merged_cells_and_hidden_worksheets(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["path", "label", "patient", "view"])
    workbook.active.append(["old.png", 0, 1, "PA"])
    workbook.active.sheet_state = "hidden"
    worksheet = workbook.create_sheet("Data")
    for row in [["Our study"], ["path", "label", "MRN"], ["a", 0, 7], ["b", None, None], ["c", 1, None]]:
        worksheet.append(row)
    for cells in ("A1:C1", "B3:B4", "C3:C4"):
        worksheet.merge_cells(cells)
    workbook.active = 1
    workbook.save(tmp_path / "labels.xlsx")
    listing = read_listing(tmp_path / "labels.xlsx")
    assert get_rows(listing, "path", "label", "patient") == [["a", "0", "7"], ["b", "0", "7"], ["c", "1", ""]]
    assert listing.warnings == []


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("filename,width,height,class,xmin,ymin,xmax,ymax\na,256,256,spot,50,80,90,130", {}),
        ("filename,width,height,class,xmin,ymin,xmax,ymax\na,256,256,spot,50,80,90,130", {"x": "xmin", "y": "ymin"}),
        ("path,x1,y1,x2,y2\na,50,80,90,130", {}),
        ("path,l,t,r,b\na,50,80,90,130", {"x": "l", "y": "t", "xmax": "r", "ymax": "b"}),
        ("path,width,height,x,y,w,h\na,256,256,50,80,40,50", {}),
    ],
)
def test_image_size_columns_are_not_box_size(read_table, text, columns):
    assert read_table(text, with_masks=True, columns=columns).table.boxes[0] == [(50, 80, 40, 50)]


def test_ct_slices_are_excluded(read_table):
    listing = read_table("path,label,view\na,0,AP Supine\nb,1,Axial\nc,1,L\n", laterals="keep")
    assert get_rows(listing, "path", "view") == [["a", "AP"], ["c", "LATERAL"]]
    assert listing.warnings == ["Excluded: 1 image from CT."]


def test_image_uuid_is_not_patient_id(read_table):
    image = "0004cfab-14fd-4e49-80ba-63a80b6bddd6"
    listing = read_table(f"path,label,patientId\n{image}.png,0,{image}\n7.png,0,7\nz.png,1,{image}\n")
    assert listing.table.patient.tolist() == ["", "7", image]


def test_other_findings_rename_negative_class(read_table):
    text = "path,label,finding\na,NORMAL,normal\nb,NORMAL,Other\nc,PNEUMONIA,opacity\n"
    assert get_rows(read_table(text), "label", "finding") == [
        ["NO_PNEUMONIA", "normal"],
        ["NO_PNEUMONIA", "other"],
        ["PNEUMONIA", "opacity"],
    ]
    assert get_rows(read_table(text, other_findings="drop"), "path", "label") == [["a", "NORMAL"], ["c", "PNEUMONIA"]]


def test_numeric_labels_are_named_after_column(read_table):
    listing = read_table("path,Pleural Effusion\na,0\nb,1\nc,-1\n", columns={"label": "Pleural Effusion"})
    assert listing.table.label.tolist() == ["NO_PLEURAL_EFFUSION", "PLEURAL_EFFUSION"]


def test_positive_without_box_is_kept(read_table):
    listing = read_table(BOXES + "a,1,1,2,3,4\nb,1,,,,\nc,0,,,,\n")
    assert get_rows(listing, "label", "boxes") == [["1", [(1, 2, 3, 4)]], ["1", []], ["0", []]]


def test_patient_id_keeps_its_thousands(read_table):
    text = "path;label;patient\na;0;1,000\nb;0;1.000\nc;0;1.0\nd;0;1000,000\ne;0;0.000\n"
    assert read_table(text).table.patient.tolist() == ["1,000", "1.000", "1", "1000", "0"]


def test_subgroup_values_stay_as_written(read_table):
    values = ["0.05", "0.5", "5.0", "1,000", "-", "+", "None", "007", "7", ""]
    text = "path;label;dose\n" + "".join(f"{index};0;{value}\n" for index, value in enumerate(values))
    assert read_table(text, subgroups=["dose"]).table["subgroup:dose"].tolist() == values


def test_gzip_table_is_validated_and_limited(tmp_path, monkeypatch):
    file = tmp_path / "labels.csv.gz"
    text = b"path,label\na.png,0\n"
    file.write_bytes(gzip.compress(text))
    monkeypatch.setattr(label_tables, "MAX_DECOMPRESSED_BYTES", len(text))
    assert get_rows(read_listing(file), "path", "label") == [["a.png", "0"]]
    for content, message in [
        (gzip.compress(text + b"\n"), "decompresses to more than"),
        (gzip.compress(text)[:-9], "not a valid gzip file"),
        (text, "not a valid gzip file"),
    ]:
        file.write_bytes(content)
        with pytest.raises(PneumoError, match=message):
            read_listing(file)


def test_formatted_empty_cell_costs_no_memory(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["path", "label"], ["a.png", 0], [], ["b.png", 1]]:
        workbook.active.append(row)
    workbook.active.cell(100_000, 5).number_format = "0.00"
    workbook.save(tmp_path / "labels.xlsx")
    tracemalloc.start()
    try:
        listing = read_listing(tmp_path / "labels.xlsx")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert get_rows(listing, "path", "label") == [["a.png", "0"], ["b.png", "1"]]
    assert peak_bytes < 10 * 2**20


def test_decomposed_accents_make_no_new_site_or_subgroup(read_table):
    listing = read_table("path,label,site\na,0,Z\u00fcrich\nb,1,Zu\u0308rich\n", subgroups=["site"])
    assert get_rows(listing, "site", "subgroup:site") == [["Z\u00fcrich", "Z\u00fcrich"]] * 2
