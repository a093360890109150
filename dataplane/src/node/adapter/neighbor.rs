//! ARP and neighbour discovery between an adapter and its host.

use xorfabric_proto::address;
use xorfabric_proto::wire::neighbor::Message;

use super::{Adapter, Env, Frame};

/// A host whose MAC is not known is asked again after this many hello intervals.
const ASK_EVERY: u8 = 5;

impl Adapter {
    #[cold]
    pub(super) fn ask_for_host(&mut self, env: &mut Env) {
        let Some(left) = self.ask_in else { return };
        self.ask_in = Some(left.checked_sub(1).unwrap_or(ASK_EVERY - 1));
        let [gateway, host] = [self.port.peer.0, self.host.into()].map(|end| address::both(end)[0]);
        let question = Message::question(gateway, self.gateway_mac, host);
        if let Some(frame) = (left == 0).then(|| env.blank_frame(question.frame_len())).flatten() {
            question.emit(env.pool.bytes_mut(&frame), None);
            self.to_host.push(&mut env.pool, frame);
            self.send_to_host(env);
        }
    }

    /// Handles a link-local frame from the host. All other nodes are behind the adapter, so it replies to ARP and
    /// neighbour discovery for every address but the host's. Other frames, such as router solicitations, get no reply.
    #[cold]
    pub(super) fn answer(&mut self, env: &mut Env, frame: Frame, message: Option<Message>) {
        env.pool.free(frame);
        let own = message.filter(|m| address::both(self.host.into()).contains(&m.sender));
        if let Some(mac) = own.and_then(|message| message.mac) {
            (self.host_mac, self.ask_in) = (mac, None);
        }
        // A host that asks for its own address is checking that nobody else has it.
        let checks_itself = |question: &Message| {
            address::both(self.host.into()).contains(&question.other)
                || question.other == question.sender
                || question.sender.is_unspecified()
        };
        if let Some(question) = message.filter(|m| m.is_question && !checks_itself(m))
            && let answer = question.answer(self.gateway_mac)
            && let Some(frame) = env.blank_frame(answer.frame_len())
        {
            self.host_mac = question.mac.unwrap_or(self.host_mac);
            answer.emit(env.pool.bytes_mut(&frame), Some(self.host_mac));
            self.to_host.push(&mut env.pool, frame);
        }
    }
}
