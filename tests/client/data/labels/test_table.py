import zipfile

import pytest

from crossmix_client.data.discovery import find_scans
from crossmix_client.data.labels.assignment import label_scans
from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.rejections import RejectionReason
from support.ct_exports import make_series, save_nifti, save_series

CLEAN = {"one": "covid", "sub/two": "gesund ü"}


@pytest.fixture
def data(tmp_path):
    save_series(
        make_series([0, 2], PatientID="007", AccessionNumber="A1", SeriesInstanceUID="1.2.1"),
        tmp_path / "one",
    )
    save_series(
        make_series([0, 2], PatientID="P2", AccessionNumber="0042", SeriesInstanceUID="1.2.2"),
        tmp_path / "sub/two",
    )
    return tmp_path


def label_directory(data, table=None, name="labels.csv"):
    if table is not None:
        (data / name).write_bytes(table.encode() if isinstance(table, str) else table)
    return label_scans(data, find_scans(data).scans)


def get_labels(result):
    return {item.scan.name: item.label for item in result.labelled}


def get_reasons(result):
    return {rejection.name: rejection.reason for _, rejection in result.refused}


@pytest.mark.parametrize(
    "table",
    [
        "scan,label\none,covid\nsub/two,gesund ü",
        "\ufeffPath ; Label\r\n.\\one\\ ; COVID \r\n;\r\n\r\nSUB\\Two;Gesund  Ü\r\n",
        'Our patients, 2020\n\nPatient ID,Class,note\n007,covid,"two\nlines"\np2,gesund ü\n',
        "patient_id\tdiagnosis\n7\tcovid\nP2\tgesund ü".encode("utf-16"),
        "sep=;\nAccession Number;label\nA1;covid\n42.0;gesund ü".encode("cp1252"),
        "label,SeriesInstanceUID\ncovid,1.2.1\ngesund ü,1.2.2",
        "id,label\n007,covid\ntwo,gesund ü",
        "scan,accession,label\none,,covid\n,0042,gesund ü",
    ],
)
def test_tables_as_people_save_them(data, table):
    result = label_directory(data, table, "Labels.CSV")
    assert (get_labels(result), result.warnings, result.refused) == (CLEAN, [], [])


def save_workbook(path, sheet):
    office = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    relation = f'<Relationships><Relationship Id="r" Type="{office}/{{}}" Target="{{}}"/></Relationships>'
    with zipfile.ZipFile(path, "w") as book:
        book.writestr("_rels/.rels", relation.format("officeDocument", "xl/workbook.xml"))
        book.writestr("xl/_rels/workbook.xml.rels", relation.format("worksheet", "worksheets/sheet1.xml"))
        book.writestr(
            "xl/workbook.xml",
            f'<workbook xmlns:r="{office}"><sheets><sheet name="A" r:id="r"/></sheets></workbook>',
        )
        book.writestr("xl/worksheets/sheet1.xml", f"<worksheet><sheetData>{sheet}</sheetData></worksheet>")


def test_a_spreadsheet_with_a_title_and_numeric_ids(data):
    rows = [["Study list"], [], ["PatientID", "Label"], [7, 1], ["P2", "Normal"]]
    text = '<c t="inlineStr"><is><t>{}</t></is></c>'
    cells = [[text.format(v) if isinstance(v, str) else f"<c><v>{v}</v></c>" for v in row] for row in rows]
    save_workbook(data / "labels.xlsx", "".join(f"<row>{''.join(row)}</row>" for row in cells))
    assert get_labels(label_directory(data)) == {"one": "1", "sub/two": "normal"}


@pytest.mark.parametrize("cells", [["Z1048576"], ["A1", "Z1048576"], ["A1", "XFD1048576"]])
def test_a_workbook_with_a_distant_cell_is_refused(data, cells):
    save_workbook(data / "labels.xlsx", "".join(f'<row><c r="{cell}"><v>1</v></c></row>' for cell in cells))
    with pytest.raises(CrossmixError, match=r"span over 2,000,000 cells|Cell limit exceeded"):
        label_directory(data)


@pytest.mark.parametrize("rounded", ["1.23457E+11", "1,23457E+11", "123457000000", "1234567890123450000"])
def test_rounded_identifiers_never_merge_patients(data, rounded):
    save_nifti(data / "three.nii")
    rows = "".join(f"{scan};{rounded};a\n" for scan in ("one", "two", "three"))
    result = label_directory(data, f"scan;patient;label\n{rows}")
    assert [item.patient for item in result.labelled] == ["007", "P2"]
    assert [warning[:5] for warning in result.warnings] == ["Row 2", "Row 3"]
    assert "Row 4 of labels.csv: a spreadsheet has rounded" in result.refused[0][1].message


def test_long_identifiers_that_are_intact_group_scans(data):
    result = label_directory(data, "scan,patient,label\none,123456789001,a\ntwo,123456789001,a")
    assert {item.patient for item in result.labelled} == {"123456789001"} and not result.warnings


def test_unmatched_conflicting_and_repeated_rows_are_all_reported(data):
    save_nifti(data / "three.nii.gz")
    save_nifti(data / "four.nii.gz")
    result = label_directory(data, "id,label\none,a\n007,b\ntwo,a\nP2,a\nnobody,a\nfour,N/A")
    assert get_labels(result) == {"sub/two": "a"}
    assert get_reasons(result) == {
        "one": RejectionReason.CONFLICTING_LABELS,
        "three.nii.gz": RejectionReason.NO_LABEL,
        "four.nii.gz": RejectionReason.NO_LABEL,
    }
    assert "Row 5 of labels.csv repeats row 4" in result.warnings[0] and "'nobody'" in result.warnings[1]


def test_zeros_are_not_guessed_between_patients(data):
    save_series(make_series([0, 2], PatientID="07"), data / "other")
    result = label_directory(data, "patient,label\n7,covid")
    assert not result.labelled and "could be" in result.warnings[0]
    assert get_labels(label_directory(data, "patient,label\n7,a\n007,b")) == {"other": "a", "one": "b"}


def test_a_patient_column_groups_nifti_files(tmp_path):
    for name in "abc":
        save_nifti(tmp_path / f"{name}.nii.gz")
    result = label_directory(tmp_path, "scan,patient,label\na.nii.gz,X,benign\nb,X,malignant\nc,,benign")
    assert [item.patient for item in result.labelled] == ["X", "X", "c.nii.gz"]


def test_a_row_can_name_a_series_that_was_passed_over(tmp_path):
    save_series(make_series(StudyInstanceUID="1.9"), tmp_path / "thin")
    save_series(
        make_series([0, 7, 14], StudyInstanceUID="1.9", SeriesInstanceUID="1.9.2"), tmp_path / "thick"
    )
    assert get_labels(label_directory(tmp_path, "patient,label\nP1,a")) == {"thin": "a"}
    assert get_labels(label_directory(tmp_path, "series_uid,label\n1.9.2,a")) == {"thick": "a"}


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("one,covid\n", "no header row"),
        ("Our list\nPatient ID;Finding\n007;a", "no label column. Its headings are 'Patient ID', 'Finding'"),
        ("Fallnummer,label\n007,a", "no column that names scans. Its headings are 'Fallnummer', 'label'"),
        ("scan,label,label\none,a,b", "two columns"),
        ('scan,label\none,"covid\ntwo,normal\n', "Row 2"),
        ("scan,label\none,covid, severe", "Row 2"),
    ],
)
def test_an_ambiguous_table_names_the_cause(data, table, cause):
    with pytest.raises(CrossmixError, match=cause):
        label_directory(data, table)


def test_class_folders(tmp_path):
    twice = make_series([0, 2], PatientID="twice")
    for directory in (" COVID/x", "normal/x"):
        save_series(twice, tmp_path / directory)
    save_series(make_series([0, 2], PatientID="P7"), tmp_path / "P7/study/series")
    save_series(make_series([0, 2]), tmp_path / "Smith")
    save_nifti(tmp_path / " COVID/a.nii")
    save_nifti(tmp_path / "loose.nii")
    result = label_directory(tmp_path)
    assert get_labels(result) == {" COVID/a.nii": "covid"}
    assert sorted(get_reasons(result).values()) == [
        RejectionReason.CONFLICTING_LABELS,
        *[RejectionReason.NO_LABEL] * 3,
    ]


def test_a_column_mapping_overrides_the_usual_headings(data):
    (data / "label-map.toml").write_text('[columns]\nLabel = "Befund"\npatient = "ID"\nsplit = ""')
    result = label_directory(data, "id,label,befund,split\n007,x,covid,3\nP2,x,gesund ü,4")
    assert (get_labels(result), result.warnings) == (CLEAN, [])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('age = "Alter"', "columns.age='Alter', and .* has no such heading"),
        ('Befund = "label"', "unknown key"),
    ],
)
def test_a_wrong_column_mapping_names_the_cause(data, line, cause):
    (data / "label-map.toml").write_text(f"[columns]\n{line}")
    with pytest.raises(CrossmixError, match=cause):
        label_directory(data, "scan,label\none,covid")
