//! Every kind of frame, for `tests/lab/wire` to capture and decode.

use dapl_evd::{Change, Fault, Flags, Outcome, Post, Status};

use crate::node::{ALL, Pair, pattern, tcp};

#[test]
fn one_of_everything() {
    let Pair { client, near, server, far } = Pair::new(tcp().crc(true));
    let exposed = server.adapter.zone().expose(vec![0; 100_000], ALL).unwrap();
    let region = exposed.remote();
    let (small, large) =
        (client.buffer(b"hello").freeze(), client.buffer(&pattern(100_000)).freeze());
    for post in [
        Post::send(small.clone()),
        Post::send(large.clone()).flags(Flags::SOLICITED),
        Post::write_immediate(large, region, 7),
        Post::write_immediate(small, region, 8).flags(Flags::SOLICITED),
    ] {
        far.recv(server.blank(100_000)).unwrap();
        near.post(post).unwrap();
        assert_eq!(client.success().transferred(), server.success().transferred());
    }
    exposed.write(0, &40_u64.to_ne_bytes()).unwrap();
    for (post, old) in [(Post::fetch_add(region, 2), 40), (Post::compare_swap(region, 42, 99), 42)]
    {
        near.post(post).unwrap();
        assert!(matches!(client.success().outcome(), Outcome::Fetched(found) if found == old));
    }
    near.post(Post::read(client.blank(100_000), region)).unwrap();
    assert!(client.bytes() == exposed.revoke());
    near.post(Post::read(client.blank(100_000), region)).unwrap();
    client.completion(Status::Failed(Fault::RemoteAccess));
    client.change(Change::Broken);
}
