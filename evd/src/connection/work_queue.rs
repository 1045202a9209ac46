//! Posts of one direction, from when they are accepted until their completions are delivered.

use std::collections::VecDeque;

use crate::{
    Post, Status,
    provider::{Ticket, Verdict, Work},
};

/// Front to back: posts that the provider has taken, then posts that it has not.
#[derive(Default)]
pub(super) struct WorkQueue {
    works: VecDeque<Work>,
    /// The ticket of the front.
    first: u32,
    taken: usize,
    /// How many have no status.
    unfinished: usize,
}

impl WorkQueue {
    #[inline(always)]
    pub(super) fn push(&mut self, post: Post) {
        self.works.push_back_mut(Work::new(post)).post.open_destination();
        self.unfinished += 1;
    }

    #[inline]
    pub(super) fn peek(&self) -> Option<&Work> {
        self.works.get(self.taken)
    }

    #[inline]
    pub(super) fn take(&mut self) -> Option<(Ticket, &Work)> {
        let work = self.works.get(self.taken)?;
        let ticket = Ticket(self.first.wrapping_add(self.taken as u32));
        self.taken += 1;
        Some((ticket, work))
    }

    #[inline]
    fn index(&self, ticket: Ticket) -> usize {
        ticket.0.wrapping_sub(self.first) as usize
    }

    /// Work that is taken and unfinished.
    #[inline]
    pub(super) fn get(&self, ticket: Ticket) -> Option<&Work> {
        let index = self.index(ticket);
        self.works.get(index).filter(|work| index < self.taken && work.status.is_none())
    }

    /// Finishes work, or says what is wrong with the provider's report.
    #[inline(always)]
    pub(super) fn complete(
        &mut self,
        ticket: Ticket,
        verdict: Verdict,
    ) -> Result<Status, &'static str> {
        self.get(ticket).ok_or("a post was completed twice, or before it was taken")?;
        let index = self.index(ticket);
        let status =
            self.works[index].conclude(verdict).ok_or("a completion does not fit its post")?;
        self.unfinished -= 1;
        Ok(status)
    }

    #[inline]
    pub(super) fn unfinished(&self) -> usize {
        self.unfinished
    }

    #[inline]
    pub(super) fn front(&self) -> Option<&Work> {
        self.works.front()
    }

    #[inline]
    pub(super) fn front_status(&self) -> Option<Status> {
        self.front()?.status
    }

    /// Removes the front, which is finished.
    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<Work> {
        self.first = self.first.wrapping_add(1);
        self.taken -= 1;
        self.works.pop_front()
    }

    /// Gives every post its last status: the successes at the front stay, `failure` stays if it
    /// comes straight after them, and all the rest are flushed.
    pub(super) fn flush(&mut self, failure: Option<Ticket>) {
        let successes =
            self.works.iter().take_while(|work| work.status == Some(Status::Success)).count();
        let fails_next = failure.is_some_and(|ticket| self.index(ticket) == successes);
        let flushed = self.works.iter_mut().skip(successes + usize::from(fails_next));
        flushed.for_each(|work| _ = work.conclude(Verdict::Flushed));
        (self.taken, self.unfinished) = (self.works.len(), 0);
    }
}
