"""Explains a text or a file, in this process or through the command."""

from jaxcomm.explain.line_filter import scan_text
from jaxcomm.explain.reading import Scan, scan_files
from jaxcomm.explain.report import explain
from tests.command import as_run, jaxcomm


def report_on(text):
    return explain(Scan(scan_text(text), {"": 1}))


def findings_in(text):
    return report_on(text).findings


def cause_in(path):
    return next((found.cause for found in explain(scan_files([str(path)])).findings), None)


def run(*arguments, **options):
    done = jaxcomm("explain", *arguments, "--json", "-", **options)
    return as_run(done.returncode, done.stdout, done.stderr)
