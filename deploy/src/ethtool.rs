//! An interface's features and queues, in the calling thread's network namespace.

use std::io;

use crate::sys::{self, Request};

const NAME_LEN: usize = 32;
/// The number of features in one block of ethtool's bitmaps.
const BLOCK: usize = 32;

/// Returns the name and the number of each feature that is on and could be switched off.
pub(crate) fn switchable_features(interface: &str) -> io::Result<Vec<(String, usize)>> {
    let names = sys::ethtool(interface, Request::FeatureNames)?;
    let count = names[2] as usize;
    let names: Vec<_> = names[3..].iter().flat_map(|word| word.to_ne_bytes()).collect();
    let states = sys::ethtool(interface, Request::Features(count.div_ceil(BLOCK) as u8))?;
    let is_switchable = |&(_, number): &(_, usize)| {
        // A block has words for what is available, requested, active and never changed.
        let block = &states[2 + 4 * (number / BLOCK)..];
        (block[0] & block[2]) >> (number % BLOCK) & 1 == 1
    };
    let name = |bytes| String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned();
    Ok(names.chunks(NAME_LEN).map(name).zip(0..count).filter(is_switchable).collect())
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
    let features = switchable_features(interface)?.into_iter();
    let numbers: Vec<_> = features.filter(|(name, _)| matches(name)).map(|f| f.1).collect();
    set_features(interface, &numbers, false).map(|()| numbers)
}

/// Returns the number of receive queues in use, if the driver reports it.
pub(crate) fn receive_queues(interface: &str) -> Option<usize> {
    let channels = sys::ethtool(interface, Request::Channels).ok()?;
    // These are the channels that only receive, and the channels that also send.
    Some((channels[5] + channels[8]) as usize).filter(|&queues| queues > 0)
}
