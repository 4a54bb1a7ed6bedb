"""The encodings, columns and labels of CSV manifests."""

from pathlib import Path

import pytest

from shards.errors import UserError
from shards.sources.registry import list_source
from tests.shards.sources.support import write_file, write_source

CLEAN_TEXT = "image,split,label,mask\nä/1.png,train,good,\nä/2.png,test,rissé,m/2.png\n"


def read_samples(text):
    return list_source(write_file("list.csv", text)).samples


def format_label_manifest(column, labels):
    return "\n".join([f"image,{column}", *(f"{index}.png,{label}" for index, label in enumerate(labels.split()))])


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN_TEXT, "utf-8-sig"),
        (CLEAN_TEXT.replace(",", "\t"), "utf-16"),
        ("sep=;\r\n" + CLEAN_TEXT.replace(",", ";").replace("\n", "\r\n").replace("/", "\\"), "utf-8"),
        ("Line 4 photos\n,,,\n" + CLEAN_TEXT.replace("\n", "\n,,,\n").replace(",", ", "), "utf-8"),
        (CLEAN_TEXT.replace("image,split", "Image,SPLIT").replace("train,good", "Train,GOOD"), "utf-8"),
        (CLEAN_TEXT.replace("image,split,label,mask", "File Name,subset,class,mask_path"), "utf-8"),
        (CLEAN_TEXT.replace("image,split,label,mask", "imagePath,Set,defect type,ground-truth"), "utf-8"),
    ],
)
def test_manifest_variant_equals_the_clean_manifest(text, encoding):
    Path("variant.csv").write_bytes(text.encode(encoding))
    assert list_source(Path("variant.csv")).samples == read_samples(CLEAN_TEXT)


def test_legacy_encoding_is_refused():
    Path("list.csv").write_bytes(CLEAN_TEXT.encode("cp1252"))
    with pytest.raises(UserError, match="line 2 is not valid UTF-8"):
        list_source(Path("list.csv"))


@pytest.mark.parametrize(
    ("column", "labels", "defect_label"),
    [
        ("label", "OK ok NG", "ng"),
        ("label", "ＯＫ good NG", "ng"),
        ("label", "good Normal crack", "crack"),
        ("result", "pass pass fail", "fail"),
        ("label", "0 0 1", "1"),
        ("label", "0.0 0.0 2", "2"),
        ("label", "good good 1", "1"),
        ("is_defective", "FALSE FALSE TRUE", "bad"),
        ("ok", "1 1 0", "bad"),
        ("defect", "none none dent", "dent"),
    ],
)
def test_label_synonyms(column, labels, defect_label):
    samples = read_samples(format_label_manifest(column, labels))
    assert [sample.label for sample in samples] == ["good", "good", defect_label]


@pytest.mark.parametrize(
    "text",
    ["image,label,split\na.png,0,train\nb.png,1,test\nc.png,1,test", "image,label,mask\na,0,\nb,1,m.png\nc,1,n.png"],
)
def test_splits_or_masks_confirm_that_a_rare_class_0_is_good(text):
    assert [sample.label for sample in read_samples(text)] == ["good", "1", "1"]


@pytest.mark.parametrize(
    "labels",
    ["1 1 0", "1 1 -1", "true true false", "negative negative positive", "A A B", "good 0 1", "good goood", "good NA"],
)
def test_labels_with_two_readings_are_refused(labels):
    with pytest.raises(UserError, match="which label in the column 'label' means good|line 3: the label"):
        read_samples(format_label_manifest("label", labels))


@pytest.mark.parametrize("cell", ["NA", "n/a", "#N/A", "nan", "None", "NULL", "-"])
def test_missing_value_is_an_empty_cell(cell):
    (sample,) = read_samples(f"image,label,split,mask,group\n1.png,good,{cell},{cell},{cell}")
    assert (sample.split, sample.masks, sample.group) == (None, [], "")


def test_group_alias_is_used():
    samples = read_samples("image,label,Serial No.\n1.png,good,A\n2.png,good,a\n3.png,good,B")
    assert [sample.group for sample in samples] == ["a", "a", "b"]


def test_standard_column_takes_precedence_over_an_alias():
    (sample,) = read_samples("filename,class,image,label\na.png,dent,b.png,good")
    assert (sample.name, sample.label) == ("b.png", "good")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2", "no header"),
        ("image,splitt,label\n1.png,train,good", "'splitt' could be the split"),
        ("image,maskk,label\n1.png,a.png,good", "Did you mean 'mask'"),
        ("image,usage,label\n1.png,train,good", "'usage' could be the split"),
        ("image,is_train,label\n1.png,1,good", "'is_train' could be the split"),
        ("image,outline,label\n1.png,set/m.png,bad", "'outline' could be the mask"),
        ("image,lot,label\n1.png,a,good\n2.png,a,good\n3.png,b,good", "'lot' could be the group"),
        ("image,class,status\n1.png,good,good", "both 'class' and 'status'"),
        ("image,label,label\n1.png,good,good", "'label' appears twice"),
        ("image,label\n1.png,", "line 2: the column 'label' is empty"),
        ("image,split,label\n1.png,train,good\n2.png,train,crack", "line 3: training images"),
        ("image,set,label\n1.png,trian,good", "line 2: the split 'trian' in the column 'set'"),
        ("image,split,label\n1.png,train,good\n./1.png,test,good", "already listed on line 2"),
        ("image,split,label\n1.png,train,good\n2.png,,good", "line 3: some rows"),
    ],
)
def test_ambiguous_manifest_is_refused(text, message):
    write_source(masks=["m.png"])
    with pytest.raises(UserError, match=message):
        read_samples(text)
