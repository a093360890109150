//! Lanes, and how classes share the eight 802.1Q priorities.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

/// A virtual channel, known by its 802.1Q priority.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct Lane(#[serde(deserialize_with = "read_priority")] u8);

fn read_priority<'de, D: Deserializer<'de>>(from: D) -> Result<u8, D::Error> {
    Some(u8::deserialize(from)?)
        .filter(|&priority| usize::from(priority) < Lane::COUNT)
        .ok_or_else(|| D::Error::custom("a lane is a number from 0 to 7"))
}

impl Lane {
    /// The number of priorities, and of classes.
    pub const COUNT: usize = 8;

    /// Returns the lane whose priority is the low three bits of `priority`.
    #[inline]
    pub const fn new(priority: usize) -> Self {
        Self((priority % Self::COUNT) as u8)
    }

    /// Returns the lane's priority, 0 to 7.
    #[inline]
    pub const fn index(self) -> usize {
        // The remainder lets the compiler drop bounds checks on arrays of `COUNT`.
        self.0 as usize % Self::COUNT
    }
}

/// A set of lanes. Bit n is priority n, as in a PFC class vector.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct LaneSet(u8);

impl LaneSet {
    /// The set with no lane.
    pub const EMPTY: Self = Self(0);

    /// The set of all eight lanes.
    pub const ALL: Self = Self(u8::MAX);

    /// Returns the set that has lane n for each bit n of `bits`.
    #[inline]
    pub const fn from_bits(bits: u8) -> Self {
        Self(bits)
    }

    /// Returns the set as a bit mask, in which bit n is lane n.
    #[inline]
    pub const fn bits(self) -> u8 {
        self.0
    }

    /// Returns whether the set has no lane.
    #[inline]
    pub const fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Returns whether `lane` is in the set.
    #[inline]
    pub const fn contains(self, lane: Lane) -> bool {
        self.0 & (1 << lane.index()) != 0
    }

    /// Adds `lane`.
    #[inline]
    pub fn insert(&mut self, lane: Lane) {
        self.0 |= 1 << lane.index();
    }

    /// Removes `lane`.
    #[inline]
    pub fn remove(&mut self, lane: Lane) {
        self.0 &= !(1 << lane.index());
    }

    /// Returns the lanes of this set that are not in `other`.
    #[inline]
    pub const fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// Returns the lanes that are in both this set and `other`.
    #[inline]
    pub const fn within(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    /// Returns the lanes that are in this set or in `other`.
    #[inline]
    pub const fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// Adds `lane` if `is_in` is true, and removes it otherwise.
    #[inline]
    pub fn set(&mut self, lane: Lane, is_in: bool) {
        if is_in { self.insert(lane) } else { self.remove(lane) }
    }

    /// Returns the lanes of the set, lowest priority first.
    #[inline]
    pub fn iter(self) -> impl Iterator<Item = Lane> {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let lane = (rest != 0).then(|| Lane::new(rest.trailing_zeros() as usize));
            rest &= rest.wrapping_sub(1);
            lane
        })
    }
}

impl FromIterator<Lane> for LaneSet {
    fn from_iter<I: IntoIterator<Item = Lane>>(lanes: I) -> Self {
        Self(lanes.into_iter().fold(0, |bits, lane| bits | 1 << lane.index()))
    }
}

/// The assignment of a fabric's eight priorities to classes and recovery. A class's routing lanes are consecutive.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LanePlan {
    classes: Vec<u8>,
    per_class: u8,
    first_of_class: [Lane; Lane::COUNT],
    routing_lane: [Option<u8>; Lane::COUNT],
    recovery: Option<Lane>,
}

impl LanePlan {
    /// Assigns `per_class` priorities to each of the distinct `classes`, and one to the recovery lane if `recovery` is
    /// set. Returns `None` if eight priorities are too few, or there is no class.
    pub fn new(classes: &[u8], per_class: usize, recovery: bool) -> Option<Self> {
        if classes.len() * per_class + usize::from(recovery) > Lane::COUNT {
            return None;
        }
        let first = |rank: usize, class: u8| match per_class {
            1 => Lane::new(class.into()),
            _ => Lane::new(rank * per_class),
        };
        let mut plan = Self {
            classes: classes.into(),
            per_class: per_class as u8,
            first_of_class: [first(0, *classes.first()?); Lane::COUNT],
            ..Self::default()
        };
        for (rank, &class) in classes.iter().enumerate() {
            let first = first(rank, class);
            *plan.first_of_class.get_mut(usize::from(class))? = first;
            for lane in 0..per_class {
                plan.routing_lane[first.index() + lane] = Some(lane as u8);
            }
        }
        if recovery {
            plan.recovery = plan.routing_lane.iter().rposition(Option::is_none).map(Lane::new);
        }
        Some(plan)
    }

    /// Returns whether [`Self::new`] could have made this plan: each class has all its lanes in a row, and recovery has
    /// another lane.
    pub(crate) fn is_sound(&self) -> bool {
        let is_first = |first: usize| {
            let is_there =
                |lane: u8| self.routing_lane.get(first + usize::from(lane)) == Some(&Some(lane));
            (0..self.per_class).all(is_there)
        };
        let is_in_a_class = |(at, lane): (usize, &Option<u8>)| {
            lane.is_none_or(|lane| {
                lane < self.per_class && at.checked_sub(lane.into()).is_some_and(is_first)
            })
        };
        self.per_class > 0
            && self.first_of_class.iter().all(|first| is_first(first.index()))
            && self.routing_lane.iter().enumerate().all(is_in_a_class)
            && self.recovery.is_none_or(|lane| self.routing_lane(lane).is_none())
    }

    /// Returns the classes that have lanes of their own.
    pub fn classes(&self) -> &[u8] {
        &self.classes
    }

    /// Returns the number of routing lanes of each class.
    pub fn per_class(&self) -> usize {
        self.per_class.into()
    }

    /// Returns the lane on which packets of `class` enter the fabric. A class that was not listed uses the lanes of the
    /// first listed class.
    #[inline]
    pub fn entry(&self, class: u8) -> Lane {
        self.first_of_class[usize::from(class) % Lane::COUNT]
    }

    /// Returns the lanes of `class`, in the order in which routing numbers them.
    pub fn of_class(&self, class: u8) -> impl Iterator<Item = Lane> + use<> {
        let first = self.entry(class).index();
        (first..first + self.per_class()).map(Lane::new)
    }

    /// Returns the number of `lane` among its class's routing lanes, or `None` if it carries no class.
    #[inline]
    pub fn routing_lane(&self, lane: Lane) -> Option<usize> {
        self.routing_lane[lane.index()].map(usize::from)
    }

    /// Returns all lanes that carry a class.
    pub fn data(&self) -> LaneSet {
        (0..Lane::COUNT).map(Lane::new).filter(|&lane| self.routing_lane(lane).is_some()).collect()
    }

    /// Returns the lane of recovery packets, if the fabric drains queues.
    #[inline]
    pub fn recovery(&self) -> Option<Lane> {
        self.recovery
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_one_lane_a_class_keeps_its_number() {
        let plan = LanePlan::new(&[3, 7], 1, true).unwrap();
        assert_eq!([3, 7, 5].map(|class| plan.entry(class).index()), [3, 7, 3]);
        assert_eq!(plan.recovery(), Some(Lane::new(6)));
        assert_eq!(plan.data().bits(), 0b1000_1000);
    }

    #[test]
    fn more_than_eight_priorities_are_refused() {
        let plan = LanePlan::new(&[0, 1, 2, 5], 2, false).unwrap();
        assert_eq!(plan.of_class(5).map(Lane::index).collect::<Vec<_>>(), [6, 7]);
        assert_eq!(LanePlan::new(&[0, 1, 2, 5], 2, true), None);
    }
}
