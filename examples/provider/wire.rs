//! The transport: a pair of channels, each of which wakes its reader.

use std::{
    sync::{
        Arc, Mutex,
        mpsc::{self, Receiver, Sender},
    },
    task::Waker,
};

/// What crosses a wire.
#[derive(Clone)]
pub(crate) enum Frame {
    Accept(Vec<u8>),
    Reject(Vec<u8>),
    Message(Message),
    /// The oldest message that was not yet acknowledged has landed in a receive.
    Landed,
    Goodbye,
    /// The other end was dropped. After any other last word, nobody reads this.
    Gone,
}

#[derive(Clone)]
pub(crate) struct Message {
    pub(crate) bytes: Vec<u8>,
    pub(crate) solicited: bool,
}

/// One end of a connection.
pub(crate) struct Wire {
    inbox: Receiver<Frame>,
    outbox: Sender<Frame>,
    reader: Arc<Mutex<Waker>>,
    peer: Arc<Mutex<Waker>>,
}

impl Wire {
    pub(crate) fn pair() -> [Self; 2] {
        let [(to_left, from_right), (to_right, from_left)] = [mpsc::channel(), mpsc::channel()];
        let [left, right] = [(); 2].map(|()| Arc::new(Mutex::new(Waker::noop().clone())));
        [
            Self { inbox: from_right, outbox: to_right, reader: left.clone(), peer: right.clone() },
            Self { inbox: from_left, outbox: to_left, reader: right, peer: left },
        ]
    }

    /// Has `waker` woken by every frame from now on, and once for those that came before.
    pub(crate) fn attach(&self, waker: &Waker) {
        self.reader.lock().unwrap().clone_from(waker);
        waker.wake_by_ref();
    }

    pub(crate) fn send(&self, frame: Frame) {
        if self.outbox.send(frame).is_ok() {
            self.peer.lock().unwrap().wake_by_ref();
        }
    }

    pub(crate) fn receive(&self) -> Option<Frame> {
        self.inbox.try_recv().ok()
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        self.send(Frame::Gone);
    }
}
