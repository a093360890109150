//! Says what waits for what in a GOAL schedule that cannot go on.

use super::{Phase, Replay};
use crate::Error;
use crate::import::{Action, Goal, Operation};
use crate::units::counted;

/// The most links of a chain of waits that an error shows.
const SHOWN: usize = 6;
/// The most messages through which a chain is followed, since each costs a search.
const MOST_MESSAGES: usize = 1000;

/// Returns whether the operation `receive` could take the message of `send`.
fn fits(send: &Operation, receive: &Operation) -> bool {
    let (Action::Send { to, tag, .. }, Action::Receive { from, tag: wanted }) =
        (send.action, receive.action)
    else {
        return false;
    };
    to == receive.rank
        && from.is_none_or(|from| from == send.rank)
        && wanted.is_none_or(|wanted| wanted == tag)
}

/// Returns an unfinished operation on which each operation that has not started depends.
fn blockers(goal: &Goal, phases: &[Phase]) -> Vec<Option<usize>> {
    let mut all = vec![None; phases.len()];
    for (index, &phase) in phases.iter().enumerate().filter(|(_, own)| **own != Phase::Ended) {
        let edges = goal.edges_from(index as u32).iter();
        for edge in edges.filter(|edge| !edge.is_on_start || phase == Phase::Waiting) {
            all[edge.to as usize] = Some(index);
        }
    }
    all
}

/// Follows the waits from the first unfinished operation, to a cycle or to a message without a partner.
pub(super) fn explain(replay: &Replay) -> Option<Error> {
    let Replay { goal, phases, .. } = replay;
    let blockers = blockers(goal, phases);
    let mut at = phases.iter().position(|&phase| phase != Phase::Ended)?;
    let (mut chain, mut is_seen, mut messages) = (Vec::new(), vec![false; phases.len()], 0);
    let (ending, remedy) = loop {
        if std::mem::replace(&mut is_seen[at], true) {
            chain.drain(..chain.iter().position(|&other| other == at)?);
            break (", which waits for the first in a cycle", "remove a dependency of the cycle");
        }
        chain.push(at);
        let own = &goal.operations[at];
        let is_partner = |(other, phase): (&Operation, &Phase)| {
            *phase == Phase::Waiting && (fits(own, other) || fits(other, own))
        };
        messages += usize::from(blockers[at].is_none());
        let partner = || goal.operations.iter().zip(phases).position(is_partner);
        match (blockers[at].or_else(partner), own.action) {
            _ if messages > MOST_MESSAGES => break (", and so on", "check the dependencies"),
            (Some(next), _) => at = next,
            (None, Action::Receive { .. }) => {
                break (", for which no send is left", "add that send, or check its rank and tag");
            }
            (None, _) => {
                break (
                    ", which is too long to be eager, and for which no receive is left",
                    "add that receive, or check its rank and tag",
                );
            }
        }
    };
    let describe = |&index: &usize| {
        let Operation { rank, span, .. } = &goal.operations[index];
        let line = goal.text.line_of(span.start);
        format!("rank {rank} `{}` (line {line})", goal.text.part(span.clone()))
    };
    let shown: Vec<_> = chain[chain.len().saturating_sub(SHOWN)..].iter().map(describe).collect();
    let left = phases.iter().filter(|&&phase| phase != Phase::Ended).count();
    Some(goal.text.refuse_at(
        goal.operations[*chain.last()?].span.clone(),
        format!(
            "{} can never end: {}{ending}",
            counted(left, "operation"),
            shown.join(" waits for ")
        ),
        remedy,
    ))
}
