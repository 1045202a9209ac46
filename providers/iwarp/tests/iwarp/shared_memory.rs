//! Peers that tamper with the memory that they share with us.

use std::{
    fs::File,
    io::{IoSlice, IoSliceMut, Write},
    mem::MaybeUninit,
    os::{
        fd::AsFd,
        linux::net::SocketAddrExt,
        unix::{
            fs::FileExt,
            net::{SocketAddr, UnixListener, UnixStream},
        },
    },
    thread,
};

use dapl_evd::{Change, Endpoint, Error, Status};
use dapl_iwarp::Shm;
use rustix::{
    cmsg_space,
    fs::{self, MemfdFlags, SealFlags},
    net::{
        self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags,
    },
    process::Uid,
};

use crate::{
    node::{Node, Pair, loopback},
    raw::REQUEST,
};

fn name(qualifier: u64) -> SocketAddr {
    SocketAddr::from_abstract_name(format!("dapl/shm/{qualifier}")).unwrap()
}

/// Connects by hand, and returns the socket and the memory that came with the reply.
fn join(node: &Node, endpoint: &Endpoint) -> (UnixStream, File) {
    let listener = node.adapter.listen(0, &node.evd).unwrap();
    let mut socket = UnixStream::connect_addr(&name(listener.qualifier())).unwrap();
    socket.write_all(REQUEST).unwrap();
    node.incoming().accept(endpoint, b"").unwrap();
    node.change(Change::Established);
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    net::recvmsg(
        &socket,
        &mut [IoSliceMut::new(&mut [0; 20])],
        &mut control,
        RecvFlags::CMSG_CLOEXEC,
    )
    .unwrap();
    let Some(RecvAncillaryMessage::ScmRights(mut attached)) = control.drain().next() else {
        panic!("the reply has no memory");
    };
    (socket, attached.next().unwrap().into())
}

#[test]
fn our_memory_has_no_name_and_cannot_be_resized() {
    let node = Node::new(Shm::new());
    let (_socket, memory) = join(&node, &node.endpoint());
    assert_eq!(fs::fstat(&memory).unwrap().st_nlink, 0);
    assert!(memory.set_len(0).is_err() && memory.set_len(1 << 30).is_err());
}

#[test]
fn a_corrupt_ring_ends_its_connection_and_no_other() {
    let Pair { client, near, server, far } = Pair::new(Shm::new());
    let endpoint = server.endpoint();
    let (mut socket, memory) = join(&server, &endpoint);
    endpoint.recv(server.blank(8)).unwrap();
    memory.write_all_at(&vec![0xa5; memory.metadata().unwrap().len() as usize], 0).unwrap();
    // The lane may have seen it and hung up already.
    let _ = socket.write(&[0]);
    server.completion(Status::Flushed);
    server.failure(Change::Broken, "corrupt ring");

    far.recv(server.blank(2)).unwrap();
    near.send(client.buffer(b"ok")).unwrap();
    assert_eq!(server.bytes(), b"ok");
}

#[test]
fn memory_that_could_shrink_under_us_is_never_mapped() {
    let node = Node::new(Shm::new());
    let other = Node::new(Shm::new());
    let size = join(&other, &other.endpoint()).1.metadata().unwrap().len();
    let memory = |size, seals| {
        let memory =
            fs::memfd_create("test", MemfdFlags::ALLOW_SEALING | MemfdFlags::CLOEXEC).unwrap();
        fs::ftruncate(&memory, size).and_then(|()| fs::fcntl_add_seals(&memory, seals)).unwrap();
        Some(memory)
    };
    // Above every qualifier that a listener picks.
    let qualifier = u64::from(std::process::id()) << 32;
    let listener = UnixListener::bind_addr(&name(qualifier)).unwrap();
    for (memory, words) in [
        (None, "without shared memory"),
        (memory(size, SealFlags::GROW), "not sealed"),
        (Some(std::io::pipe().unwrap().0.into()), "not sealed"),
        (memory(size - 4096, SealFlags::SHRINK), "wrong size"),
        (memory(size, SealFlags::SHRINK | SealFlags::WRITE), "cannot map"),
    ] {
        let endpoint = node.endpoint();
        endpoint.connect(loopback(), qualifier, b"").unwrap();
        let (socket, attached) = (listener.accept().unwrap().0, memory.as_ref().map(AsFd::as_fd));
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(attached.as_slice()));
        let reply = [IoSlice::new(b"MPA ID Rep Frame\x00\x01\x00\x00")];
        net::sendmsg(&socket, &reply, &mut control, SendFlags::empty()).unwrap();
        node.failure(Change::Refused, words);
    }
}

#[test]
fn only_loopback_addresses_name_a_peer() {
    let (client, server) = (Node::new(Shm::new()), Node::new(Shm::new()));
    let listener = server.adapter.listen(0, &server.evd).unwrap();
    let dial =
        |address: &str| client.endpoint().connect(address.parse()?, listener.qualifier(), b"");
    for address in ["127.0.0.1", "127.9.9.9", "::1"] {
        dial(address).unwrap();
        assert_eq!(server.incoming().peer().0, loopback());
    }
    assert!(matches!(dial("203.0.113.77"), Err(Error::InvalidAddress { .. })));
}

#[test]
#[ignore = "needs root"]
fn another_user_is_admitted_only_if_both_sides_say_so() {
    for (client_allows, server_allows, refusal) in
        [(false, true, Some("another user")), (true, false, Some("turned")), (true, true, None)]
    {
        let server = Node::new(Shm::new().any_user(server_allows));
        let listener = server.adapter.listen(0, &server.evd).unwrap();
        let stranger = || {
            // To the kernel, each thread has its own user.
            rustix::thread::set_thread_uid(Uid::from_raw(65_534)).unwrap();
            let client = Node::new(Shm::new().any_user(client_allows));
            let endpoint = client.endpoint();
            endpoint.connect(loopback(), listener.qualifier(), b"").unwrap();
            match refusal {
                Some(words) => client.failure(Change::Refused, words),
                None => drop(client.change(Change::Rejected)),
            }
        };
        thread::scope(|scope| {
            scope.spawn(stranger);
            if refusal.is_none() {
                server.incoming().reject(b"").unwrap();
            }
        });
        assert!(server.evd.dequeue().unwrap().is_none());
    }
}
