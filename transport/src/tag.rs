//! How messages are labelled and selected.

/// A process's number in its job, from 0.
pub type Rank = usize;

/// The label of a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tag {
    /// Keeps libraries and teams apart: no pattern matches across contexts.
    pub context: u32,
    /// Free for the caller, all 64 bits.
    pub value: u64,
}

impl Tag {
    /// The tag `value` in `context`.
    pub const fn new(context: u32, value: u64) -> Self {
        Tag { context, value }
    }
}

/// A bare number is a tag in context 0.
impl From<u64> for Tag {
    #[inline]
    fn from(value: u64) -> Self {
        Tag::new(0, value)
    }
}

/// Which messages a receive or a probe accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    pub(crate) source: Option<Rank>,
    pub(crate) envelope: Envelope,
    pub(crate) mask: u64,
}

impl Pattern {
    /// Any active message.
    pub(crate) const ACTIVE: Pattern = Pattern {
        source: None,
        envelope: Envelope {
            channel: Envelope::ACTIVE,
            value: 0,
        },
        mask: 0,
    };

    /// Messages from `source` with `tag`.
    #[inline]
    pub fn new(source: Rank, tag: impl Into<Tag>) -> Self {
        Pattern {
            source: Some(source),
            ..Pattern::any_source(tag)
        }
    }

    /// Messages from any rank with `tag`.
    #[inline]
    pub fn any_source(tag: impl Into<Tag>) -> Self {
        Pattern {
            source: None,
            envelope: tag.into().into(),
            mask: u64::MAX,
        }
    }

    /// Compares only the bits of the tag's value that are set in `mask`; 0 accepts any value.
    #[inline]
    #[must_use]
    pub fn masked(self, mask: u64) -> Self {
        Pattern { mask, ..self }
    }

    #[inline]
    pub(crate) fn accepts(&self, source: Rank, envelope: Envelope) -> bool {
        self.envelope.channel == envelope.channel
            && (self.envelope.value ^ envelope.value) & self.mask == 0
            && self.source.is_none_or(|wanted| wanted == source)
    }
}

/// What a finished operation moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The rank at the other end: for a receive, the sender.
    pub source: Rank,
    /// The message's tag.
    pub tag: Tag,
    /// The message's length in bytes.
    pub len: usize,
}

/// A tag as it travels. Channels above the callers' 32-bit contexts are the transport's own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Envelope {
    pub(crate) channel: u64,
    pub(crate) value: u64,
}

impl Envelope {
    pub(crate) const ACTIVE: u64 = 1 << 32;
    pub(crate) const SETUP: u64 = 2 << 32;

    #[inline]
    pub(crate) fn status(self, source: Rank, len: usize) -> Status {
        Status {
            source,
            tag: Tag::new(self.channel as u32, self.value),
            len,
        }
    }
}

impl From<Tag> for Envelope {
    #[inline]
    fn from(tag: Tag) -> Self {
        Envelope {
            channel: tag.context.into(),
            value: tag.value,
        }
    }
}
