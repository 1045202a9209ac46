//! A peer that says exactly what a test wants. It shares no code with the provider.

use std::{
    io::{ErrorKind, Read, Write},
    net::TcpStream,
};

use dapl_evd::{Change, Endpoint, RemoteRegion};

use crate::node::{Node, PATIENCE};

pub(crate) const WRITE: u8 = 0;
pub(crate) const READ_REQUEST: u8 = 1;
pub(crate) const READ_RESPONSE: u8 = 2;
pub(crate) const SEND: u8 = 3;
pub(crate) const TERMINATE: u8 = 7;
pub(crate) const ATOMIC_REQUEST: u8 = 10;
pub(crate) const ATOMIC_RESPONSE: u8 = 11;

/// A request of revision 1, with no CRC and no private data.
pub(crate) const REQUEST: &[u8] = b"MPA ID Req Frame\x00\x01\x00\x00";

fn frame(body: &[&[u8]]) -> Vec<u8> {
    let body = body.concat();
    let mut frame = [&(body.len() as u16).to_be_bytes()[..], &body].concat();
    frame.resize(frame.len().next_multiple_of(4), 0);
    frame.extend(crc32c::crc32c(&frame).to_le_bytes());
    frame
}

/// The last frame of a write or a read response.
pub(crate) fn tagged(opcode: u8, key: u32, address: u64, payload: &[u8]) -> Vec<u8> {
    frame(&[&[0xc1, 0x40 | opcode], &key.to_be_bytes(), &address.to_be_bytes(), payload])
}

/// The last frame of any other message.
pub(crate) fn untagged(opcode: u8, [queue, sequence, offset]: [u32; 3], payload: &[u8]) -> Vec<u8> {
    let fields = [0, queue, sequence, offset].map(u32::to_be_bytes);
    frame(&[&[0x41, 0x40 | opcode], fields.as_flattened(), payload])
}

pub(crate) fn write(to: RemoteRegion) -> Vec<u8> {
    tagged(WRITE, to.key(), to.address(), &vec![0xee; to.len() as usize])
}

pub(crate) fn read(sequence: u32, from: RemoteRegion) -> Vec<u8> {
    let (len, key) = ((from.len() as u32).to_be_bytes(), from.key().to_be_bytes());
    let body = [&[0; 12][..], &len, &key, &from.address().to_be_bytes()].concat();
    untagged(READ_REQUEST, [1, sequence, 0], &body)
}

pub(crate) fn add_one(word: RemoteRegion) -> Vec<u8> {
    let operands = [word.address(), 1, 0, 0, !0].map(u64::to_be_bytes);
    let body = [&[0; 8][..], &word.key().to_be_bytes(), operands.as_flattened()].concat();
    untagged(ATOMIC_REQUEST, [1, 1, 0], &body)
}

pub(crate) struct RawPeer(pub(crate) TcpStream);

impl RawPeer {
    pub(crate) fn new(stream: TcpStream) -> Self {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_nodelay(true).unwrap();
        Self(stream)
    }

    pub(crate) fn dial(port: u64) -> Self {
        Self::new(TcpStream::connect(("127.0.0.1", port as u16)).unwrap())
    }

    /// Connects to `endpoint` without a word, so that it may not send yet.
    pub(crate) fn join_silently(node: &Node, endpoint: &Endpoint) -> Self {
        let listener = node.adapter.listen(0, &node.evd).unwrap();
        let mut peer = Self::dial(listener.qualifier());
        peer.say(REQUEST);
        node.incoming().accept(endpoint, b"").unwrap();
        assert!(peer.hear(REQUEST.len()).starts_with(b"MPA ID Rep Frame"));
        node.change(Change::Established);
        peer
    }

    pub(crate) fn join(node: &Node, endpoint: &Endpoint) -> Self {
        let mut peer = Self::join_silently(node, endpoint);
        peer.say(&tagged(WRITE, 0, 0, b""));
        peer
    }

    pub(crate) fn say(&mut self, bytes: &[u8]) {
        self.0.write_all(bytes).unwrap();
    }

    pub(crate) fn hear(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    /// The opcode of the next frame, and what follows its DDP header.
    pub(crate) fn frame(&mut self) -> (u8, Vec<u8>) {
        let len = usize::from(u16::from_be_bytes(self.hear(2).try_into().unwrap()));
        let body = self.hear((len + 2).next_multiple_of(4) + 2);
        (body[1] & 0xf, body[if body[0] & 0x80 == 0 { 18 } else { 14 }..len].to_vec())
    }

    /// Skips to the terminate message, which must be the last frame, and returns its code.
    pub(crate) fn terminate_code(&mut self) -> u16 {
        let (_, body) =
            std::iter::repeat_with(|| self.frame()).find(|it| it.0 == TERMINATE).unwrap();
        self.expect_end();
        u16::from_be_bytes([body[0], body[1]])
    }

    #[track_caller]
    pub(crate) fn expect_end(&mut self) {
        let outcome = self.0.read(&mut [0]).map_err(|error| error.kind());
        assert!(matches!(outcome, Ok(0) | Err(ErrorKind::ConnectionReset)), "{outcome:?}");
    }
}
