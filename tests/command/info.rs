//! `dapl info`.

use crate::support::{ADAPTERS, dapl, json, text};

#[test]
fn it_lists_what_each_adapter_declares() {
    let (listed, shown) = (json("info"), text(&mut dapl("info")));
    for name in ADAPTERS {
        let found = listed["adapters"].as_array().unwrap().iter().find(|it| it["name"] == name);
        let (found, adapter) = (found.expect(name), dapl::open(name).unwrap());
        assert_eq!(found["limits"]["message_size"], adapter.info().limits.message_size);
        let capabilities = found["capabilities"].as_array().unwrap();
        assert_eq!(capabilities.len(), adapter.info().capabilities.iter().count());
        assert!(shown.lines().any(|line| line == name), "{shown}");
    }
}

#[test]
fn spellings_of_an_adapter_give_one_answer() {
    let clean = text(&mut dapl("info --adapter tcp:127.0.0.1"));
    assert_eq!(clean.matches("limits").count(), 1);
    for typed in ["TCP", " tcp:LocalHost\r\n", "tcp 127.0.0.1", "tcp:[::ffff:127.0.0.1]"] {
        assert_eq!(text(dapl("info --adapter").arg(typed)), clean, "{typed:?}");
    }
}
