"""Helpers for the tests of `pneumo compare`."""

import html

import pandas as pd

from support import STORED_RUNS, run_cli

FORMAT_1 = STORED_RUNS / "format1"
FORMAT_2 = STORED_RUNS / "format2"
KNN = ("model=knn", "model.params.n_neighbors=5", "features.size=16", "report.images=false", "logger=none")
KNN_ON_STORED = (*KNN, "data=demo", "data.demo.patients=40", "target_sensitivity=0.8")
SITES = ("data=demo", "data.demo.patients=90", "data.demo.sites=3")


def run_compare(output, *inputs):
    run_cli("compare", *inputs, "-o", output)
    return pd.read_csv(output / "comparison.csv"), html.unescape((output / "report.html").read_text())


def get_headline(page):
    return page.partition("<strong>")[2].partition("</strong>")[0]
