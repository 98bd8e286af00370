//! The page's figures. How it looks and behaves is tested in a browser, by tests/inspect/report_page.py.

use serde_json::{Value, json};

use crate::{MIB, Scratch};

fn report(scratch: &Scratch) -> Value {
    report_with(scratch, "")
}

fn report_with(scratch: &Scratch, flags: &str) -> Value {
    let run = scratch.run(format!("report t.csv -o page.html {flags}").trim_end());
    assert_eq!(run.status, 0, "{}", run.errors);
    let page = scratch.read("page.html");
    let data = page.split_once("type=\"application/json\">").unwrap().1;
    serde_json::from_str(data.split_once("</script>").unwrap().0).unwrap()
}

#[test]
fn the_smallest_limit_completes_and_one_page_less_does_not() {
    let scratch = Scratch::with_sample();
    let (report, replay) = (report(&scratch), scratch.run("replay t.csv --backend host --json").json());
    assert_eq!(report["peak_live"], replay["peak_live_bytes"]);
    assert_eq!(report["peak_held"], replay["peak_held_bytes"]);
    let limit = report["smallest_limit"].as_u64().unwrap();
    let status =
        |limit| scratch.run(&format!("replay t.csv --backend host --passes 20 --limit {limit}")).status;
    assert_eq!((status(limit), status(limit - 2 * MIB)), (0, 1));
}

#[test]
fn a_trace_larger_than_this_machine_is_still_predicted() {
    let size = 600 * 1024 * MIB;
    let scratch = Scratch::with_rows(&format!("1,0,allocate,0xa,{size},0\n"));
    let report = report(&scratch);
    assert_eq!((&report["peak_held"], &report["smallest_limit"]), (&json!(size), &json!(size)));
    assert_eq!(scratch.run(&format!("replay t.csv --backend host --limit {size}")).status, 0);
}

#[test]
fn a_trace_that_cannot_replay_still_gets_its_page() {
    let report = report(&Scratch::with_rows("1,0,allocate,0xa,18446744073709551615,0\n"));
    assert_eq!((&report["peak_live"], &report["peak_held"]), (&json!(u64::MAX), &json!(null)));
    assert!(report["notes"][0].as_str().unwrap().contains("stopped at line 2"));
}

/// The slabs that the first pass leaves have no hole for the last block on the second.
#[test]
fn no_limit_is_recommended_if_a_later_pass_runs_out_of_pinned_memory() {
    let scratch = Scratch::with_trace(
        "Action,Pointer,Size,Memory\nallocate,0x1,1000,\n\
         allocate,0x2,2097152,pinned\nfree,0x2,2097152,pinned\n\
         allocate,0x3,4194304,pinned\nfree,0x3,4194304,pinned\n\
         allocate,0x4,2097152,pinned\nallocate,0x5,10485760,pinned\n",
    );
    let report = report_with(&scratch, "--host-limit 12MiB --host-pages slabs");
    assert_eq!((&report["peak_held"], &report["smallest_limit"]), (&json!(2 * MIB), &json!(null)));
    assert!(report["notes"][0].as_str().unwrap().contains("`host_limit`"), "{}", report["notes"]);
}

#[test]
fn the_trace_of_a_report_holds_one_replay() {
    let scratch = Scratch::with_sample();
    assert_eq!(scratch.run("report t.csv --trace again.csv").status, 0);
    assert_eq!(scratch.read("again.csv").lines().count(), scratch.read("t.csv").lines().count());
}
