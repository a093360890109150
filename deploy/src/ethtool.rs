//! An interface's features and queues, in the calling thread's network namespace.

use std::io;

use crate::sys::{self, Request};

/// The words of a feature's name.
const NAME_WORDS: usize = 8;
/// The number of features in one block of ethtool's bitmaps.
const BLOCK: usize = 32;

/// A feature that is on.
pub(crate) struct Feature {
    pub(crate) name: String,
    number: usize,
    is_switchable: bool,
}

/// Returns the text that the kernel has put into these `words`.
pub(crate) fn text(words: &[u32]) -> String {
    let bytes: Vec<_> =
        words.iter().flat_map(|word| word.to_ne_bytes()).take_while(|&byte| byte != 0).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

pub(crate) fn active_features(interface: &str) -> io::Result<Vec<Feature>> {
    let names = sys::ethtool(interface, Request::FeatureNames)?;
    let count = names[2] as usize;
    let states = sys::ethtool(interface, Request::Features(count.div_ceil(BLOCK) as u8))?;
    let if_active = |(name, number): (&[u32], usize)| {
        // A block has words for what is available, requested, active and never changed.
        let bit =
            |word: usize| states[2 + 4 * (number / BLOCK) + word] >> (number % BLOCK) & 1 == 1;
        bit(2).then(|| Feature { name: text(name), number, is_switchable: bit(0) })
    };
    Ok(names[3..].chunks(NAME_WORDS).zip(0..count).filter_map(if_active).collect())
}

/// Switches the features with these numbers on or off.
pub(crate) fn set_features(interface: &str, numbers: &[usize], is_on: bool) -> io::Result<()> {
    if numbers.is_empty() {
        return Ok(());
    }
    let count = sys::ethtool(interface, Request::FeatureCount)?[4] as usize;
    let mut blocks = vec![[0; 2]; count.div_ceil(BLOCK)];
    for number in numbers {
        let [valid, requested] = &mut blocks[number / BLOCK];
        *valid |= 1 << (number % BLOCK);
        *requested |= u32::from(is_on) << (number % BLOCK);
    }
    sys::ethtool(interface, Request::SetFeatures(&blocks)).map(drop)
}

/// Switches off the features whose names `matches` accepts, and returns their numbers.
pub(crate) fn switch_off(
    interface: &str,
    matches: impl Fn(&str) -> bool,
) -> io::Result<Vec<usize>> {
    let features = active_features(interface)?.into_iter();
    let numbers: Vec<_> = features
        .filter(|own| own.is_switchable && matches(&own.name))
        .map(|own| own.number)
        .collect();
    set_features(interface, &numbers, false).map(|()| numbers)
}

/// The numbers of channels that only receive, that only send, that do other work, and that receive and send.
pub(crate) type Channels = [u32; 4];

pub(crate) fn channels(interface: &str) -> io::Result<Channels> {
    sys::ethtool(interface, Request::Channels).map(|words| std::array::from_fn(|at| words[5 + at]))
}

pub(crate) fn set_channels(interface: &str, channels: Channels) -> io::Result<()> {
    sys::ethtool(interface, Request::SetChannels(channels)).map(drop)
}

/// Returns the most channels that could both receive and send, if the driver reports it.
pub(crate) fn most_channels(interface: &str) -> Option<usize> {
    sys::ethtool(interface, Request::Channels).ok().map(|words| words[4] as usize)
}

/// Returns the number of receive queues in use, if the driver reports it.
pub(crate) fn receive_queues(interface: &str) -> Option<usize> {
    let [rx, _, _, combined] = channels(interface).ok()?;
    Some((rx + combined) as usize).filter(|&queues| queues > 0)
}
