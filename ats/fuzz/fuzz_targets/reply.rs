//! Feeds arbitrary bytes to the parser of the subnet administrator's replies.
#![no_main]

libfuzzer_sys::fuzz_target!(|datagram: &[u8]| dapl_ats::check_reply(datagram));
