//! The segments of one post.

use std::{fmt, mem, slice};

use super::{
    Buffer, Frozen,
    span::{MAX_SPAN, Span, Vacancy, View},
};
use crate::{Error, Refused};

/// The segments of one post, in order: usually a single [`Buffer`] or [`Frozen`] slice.
///
/// One segment needs no allocation. A list allocates once, and can be posted again as it comes
/// back.
pub struct Buffers(Repr);

#[allow(clippy::box_collection, reason = "a thin pointer keeps events within a cache line")]
enum Repr {
    One(Span),
    List(Option<Box<Vec<Span>>>),
}

const _: () = assert!(size_of::<Buffers>() == 3 * size_of::<u64>());

/// One of the segments in [`Buffers`].
#[derive(Debug)]
#[non_exhaustive]
pub enum Segment {
    /// A segment that has one owner.
    Buffer(Buffer),
    /// A segment that is shared.
    Frozen(Frozen),
}

impl Buffers {
    /// No segments: an empty message, or a receive for one.
    #[inline]
    pub const fn new() -> Self {
        Self(Repr::List(None))
    }

    /// Appends the segments of `more`.
    pub fn push(&mut self, more: impl Into<Self>) {
        for span in more.into().into_spans() {
            self.0 = match mem::take(self).0 {
                Repr::List(None) => Repr::One(span),
                Repr::One(first) => Repr::List(Some(Box::new(vec![first, span]))),
                Repr::List(Some(mut list)) => {
                    list.push(span);
                    Repr::List(Some(list))
                }
            };
        }
    }

    /// The bytes in all segments.
    #[inline]
    pub fn len(&self) -> usize {
        match &self.0 {
            Repr::One(span) => span.len(),
            Repr::List(_) => self.spans().iter().map(Span::len).sum(),
        }
    }

    /// Whether the segments hold no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The most bytes that the segments can hold.
    pub fn capacity(&self) -> usize {
        self.spans().iter().map(Span::capacity).sum()
    }

    /// The bytes of each segment.
    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.spans().iter().map(Span::bytes)
    }

    /// The bytes, unless there are several segments.
    #[inline]
    pub fn as_slice(&self) -> Option<&[u8]> {
        match self.spans() {
            [] => Some(&[]),
            [span] => Some(span.bytes()),
            _ => None,
        }
    }

    /// A copy of the bytes of all segments.
    pub fn to_vec(&self) -> Vec<u8> {
        self.iter().collect::<Vec<_>>().concat()
    }

    /// The one [`Buffer`] that was posted.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] if it was anything else.
    #[inline]
    pub fn into_buffer(self) -> Result<Buffer, Refused<Self>> {
        match self.0 {
            Repr::One(span) if !span.is_frozen() => Ok(Buffer(span)),
            other => {
                let error = Error::InvalidArgument("the segments are not one writable buffer");
                Err(Refused::new(error, Self(other)))
            }
        }
    }

    /// Takes the segments apart.
    pub fn into_segments(self) -> impl Iterator<Item = Segment> {
        self.into_spans().map(|span| match span.is_frozen() {
            true => Segment::Frozen(Frozen(span.into_view())),
            false => Segment::Buffer(Buffer(span)),
        })
    }

    fn into_spans(self) -> impl Iterator<Item = Span> {
        let (one, list) = match self.0 {
            Repr::One(span) => (Some(span), None),
            Repr::List(list) => (None, list),
        };
        one.into_iter().chain(list.into_iter().flat_map(|list| *list))
    }

    #[inline]
    pub(crate) fn spans(&self) -> &[Span] {
        match &self.0 {
            Repr::One(span) => slice::from_ref(span),
            Repr::List(Some(list)) => list,
            Repr::List(None) => &[],
        }
    }

    #[inline(always)]
    pub(crate) fn is_revoked(&self) -> bool {
        match &self.0 {
            Repr::One(span) => span.is_revoked(),
            Repr::List(_) => self.spans().iter().any(Span::is_revoked),
        }
    }

    /// Returns them to their pools, and gives `later` what must wait until no lock is held.
    #[inline(always)]
    pub(crate) fn vacate(self, later: impl FnMut(Vacancy)) {
        match self.0 {
            Repr::One(span) => span.vacate().into_iter().for_each(later),
            list => Self(list).into_spans().filter_map(Span::vacate).for_each(later),
        }
    }

    /// Sets the lengths so that the segments hold `len` bytes, or all they can, front first.
    #[inline(always)]
    pub(crate) fn fill_to(&mut self, mut len: usize) {
        match &mut self.0 {
            Repr::One(span) => span.resize(len),
            Repr::List(None) => {}
            Repr::List(Some(list)) => {
                for span in list.iter_mut() {
                    span.resize(len);
                    len -= span.len();
                }
            }
        }
    }
}

impl Default for Buffers {
    #[inline]
    fn default() -> Self {
        Self::new()
    }
}

impl From<Buffer> for Buffers {
    #[inline]
    fn from(buffer: Buffer) -> Self {
        Self(Repr::One(buffer.0))
    }
}

impl From<Frozen> for Buffers {
    #[inline(always)]
    fn from(Frozen(view): Frozen) -> Self {
        if view.len() <= MAX_SPAN {
            Self(Repr::One(Span::frozen(view)))
        } else {
            Self(Repr::List(Some(in_parts(view).into())))
        }
    }
}

/// No adapter takes this much in one post, but the refusal must give every byte back.
#[cold]
fn in_parts(view: View) -> Vec<Span> {
    let part = |offset| Span::frozen(view.clone().narrow(offset, MAX_SPAN));
    (0..view.len()).step_by(MAX_SPAN).map(part).collect()
}

impl From<Segment> for Buffers {
    fn from(segment: Segment) -> Self {
        match segment {
            Segment::Buffer(buffer) => buffer.into(),
            Segment::Frozen(frozen) => frozen.into(),
        }
    }
}

impl<T: Into<Buffers>, const N: usize> From<[T; N]> for Buffers {
    fn from(segments: [T; N]) -> Self {
        segments.into_iter().collect()
    }
}

impl<T: Into<Buffers>> FromIterator<T> for Buffers {
    fn from_iter<I: IntoIterator<Item = T>>(segments: I) -> Self {
        let mut buffers = Self::new();
        segments.into_iter().for_each(|segment| buffers.push(segment));
        buffers
    }
}

impl fmt::Debug for Buffers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffers({} bytes in {} segments)", self.len(), self.spans().len())
    }
}
