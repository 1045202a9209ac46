//! `dapl conform`. The kit's own tests run every scenario; these are about the command.

use serde_json::json;

use crate::support::{assert_fails, dapl, json, text};

#[test]
fn it_explains_each_skip_and_ends_with_the_summary() {
    let shown = text(dapl("conform connect/accept").arg(" Message/Delivered SPLIT manual\r\n"));
    let skip = "skip  message/delivered (split, manual): the adapter does not declare DELIVERY";
    assert_eq!(shown, format!("{skip}\n4 passed, 0 failed, 1 skipped\n"));
}

#[test]
fn json_has_every_case() {
    let report = json("conform --adapter shm connect/accept message/delivered");
    assert_eq!([&report["passed"], &report["failed"], &report["skipped"]], [4, 0, 4]);
    let (first, last) = (&report["cases"][0], &report["cases"][7]);
    let fields = ["name", "layout", "progress", "verdict"];
    assert_eq!(fields.map(|it| &first[it]), ["connect/accept", "merged", "automatic", "passed"]);
    assert_eq!((&last["verdict"], &last["missing"]), (&json!("skipped"), &json!(["delivery"])));
}

#[test]
fn a_list_opens_no_adapter() {
    let listed = json("conform --adapter nonsense --list p4");
    assert_eq!(listed["scenarios"][0]["name"], "order/across-evds");
}

#[test]
fn bad_input_is_named() {
    assert_fails("conform --adapter nonsense", 1, "unknown adapter \"nonsense\"");
    assert_fails("conform rdma/ rmda/", 1, "no scenario matches \"rmda/\"");
    assert_fails("conform --patience 0", 2, "--patience");
}
