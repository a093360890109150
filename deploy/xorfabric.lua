-- Wireshark dissector for xorfabric: INT-MD (P4.org 2.1), its telemetry reports (2.0), HPCC's telemetry, the frames under
-- EtherType 0x88B5, the shims of repair, parity, order and rate control, reliable flows, in-network collectives, and generated traffic.
--
--   xorfabric dissector > ~/.local/lib/wireshark/plugins/xorfabric.lua
--   tshark -X lua_script:xorfabric.lua -r FILE

local ip_protocols, udp_ports = DissectorTable.get("ip.proto"), DissectorTable.get("udp.port")
local ip, data = Dissector.get("ip"), Dissector.get("data")

-- A protocol, and a function that declares a field of it: name, label, bytes, and perhaps names of values and a mask.
local function protocol(name, title)
  local proto = Proto(name, title)
  local types = { ftypes.UINT8, ftypes.UINT16, ftypes.UINT24, ftypes.UINT32, [5] = ftypes.UINT64, [6] = ftypes.UINT64, [8] = ftypes.UINT64 }
  local function field(key, label, bytes, names, mask)
    local made = bytes and ProtoField.new(label, name .. "." .. key, types[bytes], names, base.DEC, mask)
      or ProtoField.bytes(name .. "." .. key, label)
    proto.fields = { made }
    return { field = made, bytes = bytes }
  end
  return proto, field
end

-- Reads fields one after another. A frame that is too short for one is marked as malformed.
local Reader = {}
Reader.__index = Reader
local too_short = {}

local function reader(tvb, tree)
  return setmetatable({ tvb = tvb, tree = tree, at = 0 }, Reader)
end

function Reader:left()
  return self.tvb:len() - self.at
end

function Reader:range(bytes)
  if bytes < 0 or bytes > self:left() then error(too_short) end
  self.at = self.at + bytes
  return self.tvb(self.at - bytes, bytes)
end

-- Several fields share the same bytes. Gives those as a number, if they are at most four.
function Reader:read(first, ...)
  local range = self:range(first.bytes)
  for _, one in ipairs({ first, ... }) do self.tree:add(one.field, range) end
  return first.bytes <= 4 and range:uint() or nil
end

-- Reads a field that starts in the last byte of the one before it.
function Reader:read_on(field)
  self.at = self.at - 1
  return self:read(field)
end

function Reader:bytes(field, count)
  if count > 0 then self.tree:add(field.field, self:range(count)) end
end

-- Reads so many bytes by `work`, under a heading.
function Reader:group(title, bytes, work)
  local range = self:range(bytes)
  work(reader(range:tvb(), self.tree:add(range, title)))
end

function Reader:rest()
  return self:left() > 0 and self:range(self:left()):tvb() or nil
end

local function dissect(proto, work)
  local short = ProtoExpert.new(proto.name:lower() .. ".short", "Too short", expert.group.MALFORMED, expert.severity.ERROR)
  proto.experts = { short }
  proto.dissector = function(tvb, info, tree)
    local item = tree:add(proto, tvb())
    info.cols.protocol = proto.name
    local is_read, problem = pcall(work, reader(tvb, item), info, tree)
    if problem == too_short then
      item:add_proto_expert_info(short)
    elseif not is_read then
      error(problem)
    end
    return tvb:len()
  end
end

local function bits(value, low, count)
  return math.floor(value / 2 ^ low) % 2 ^ count
end

local function inner(from, number, info, tree)
  local rest = from:rest()
  if rest then (ip_protocols:get_dissector(number) or data):call(rest, info, tree) end
end

-- INT

local int, field = protocol("int", "In-band Network Telemetry")
int.prefs.port = Pref.uint("UDP port", 9555, "telemetry.udp_port")
local I = {
  type = field("type", "Type", 1, { "MD", "Destination", "MX" }, 0xf0),
  next = field("next", "Next protocol type", 1, { [0] = "None", "UDP payload", "Another transport header" }, 0x0c),
  words = field("length", "Length (words)", 1),
  port = field("port", "Original port", 2),
  protocol = field("protocol", "Original protocol", 2, nil, 0x00ff),
  version = field("version", "Version", 2, nil, 0xf000),
  discard = field("discard", "Discard", 2, nil, 0x0800),
  hops_exceeded = field("hops_exceeded", "Hop count exceeded", 2, nil, 0x0400),
  mtu_exceeded = field("mtu_exceeded", "MTU exceeded", 2, nil, 0x0200),
  hop_words = field("hop_length", "Length of a hop (words)", 1, nil, 0x1f),
  remaining = field("remaining_hops", "Remaining hops", 1),
  instructions = field("instructions", "Instructions", 2),
  domain = field("domain", "Domain", 2, { [0] = "None", [0x7866] = "xorfabric" }),
  domain_instructions = field("domain_instructions", "Domain's instructions", 2),
  domain_flags = field("domain_flags", "Domain's flags", 2),
  rate_lane = field("fpfc.lane", "F-PFC: lane", 2, nil, 0xe000),
  rate_code = field("fpfc.rate", "F-PFC: rate (5 bits of exponent, 8 that count 100 bit/s)", 2, nil, 0x1fff),
  other = field("hop.other", "Other metadata"),
}
local meter = {
  field("hop.meter.rate", "Link's rate (coded)", 2),
  field("hop.meter.could", "Could have sent (8 bytes)", 3),
  field("hop.meter.sent", "Has sent (8 bytes)", 3),
}
-- What each bit of the instructions asks for, from the highest on.
local metadata = {
  { field("hop.node", "Node", 4) },
  { field("hop.ingress_port", "Ingress port", 2), field("hop.egress_port", "Egress port", 2) },
  { field("hop.latency", "Latency (ns)", 4) },
  { field("hop.queue_id", "Queue", 1), field("hop.queue_bytes", "Queue depth (bytes)", 3) },
  { field("hop.ingress_time", "Ingress time", 8) },
  { field("hop.egress_time", "Egress time", 8) },
  { field("hop.ingress_port2", "Ingress port, level 2", 4), field("hop.egress_port2", "Egress port, level 2", 4) },
  { field("hop.utilization", "Egress utilization", 4) },
  { field("hop.buffer_id", "Buffer", 1), field("hop.buffer_bytes", "Buffer occupancy", 3) },
}

local function read_all(from, fields)
  for _, one in ipairs(fields) do from:read(one) end
end

local function read_hop(from, instructions, has_meter)
  for place, fields in ipairs(metadata) do
    if bits(instructions, 16 - place, 1) == 1 then read_all(from, fields) end
  end
  if has_meter then read_all(from, meter) end
  from:bytes(I.other, from:left())
end

dissect(int, function(from, info, tree)
  local first, words = from:read(I.type, I.next), from:read(I.words)
  local has_transport = bits(first, 2, 2) == 2
  local original = from:read(has_transport and I.protocol or I.port)
  from:group("Header and hops", words * 4, function(stack)
    stack:read(I.version, I.discard, I.hops_exceeded, I.mtu_exceeded)
    local hop_len = stack:read(I.hop_words) % 32 * 4
    stack:read(I.remaining)
    local instructions, is_ours = stack:read(I.instructions), stack:read(I.domain) == 0x7866
    local has_meter = stack:read(I.domain_instructions) >= 0x8000 and is_ours
    if is_ours then stack:read(I.domain_flags, I.rate_lane, I.rate_code) else stack:read(I.domain_flags) end
    local hops = bits(first, 4, 4) == 1 and hop_len > 0 and math.floor(stack:left() / hop_len) or 0
    for number = hops, 1, -1 do
      stack:group("Hop " .. number, hop_len, function(hop) read_hop(hop, instructions, has_meter) end)
    end
    stack:bytes(I.other, stack:left())
    info.cols.info = hops .. " hop(s)"
  end)
  from.tree:set_len(from.at)
  inner(from, has_transport and original % 256 or 255, info, tree)
end)

local report, field = protocol("int_report", "Telemetry Report")
report.prefs.port = Pref.uint("UDP port", 32766, "The port of telemetry.collector")
local R = {
  version = field("version", "Version", 4, nil, 0xf0000000),
  hardware = field("hardware", "Hardware", 4, nil, 0x0fc00000),
  sequence = field("sequence", "Sequence number", 4, nil, 0x003fffff),
  node = field("node", "Node", 4),
  type = field("type", "Type", 1, { [0] = "Inner only", "INT", "IOAM" }, 0xf0),
  inner = field("inner", "Inner type", 1, { [0] = "None", "TLV", "Domain's", "Ethernet", "IPv4", "IPv6" }, 0x0f),
  words = field("length", "Length (words)", 1),
  metadata_words = field("metadata_length", "Length of metadata (words)", 1),
  flags = field("flags", "Flags: dropped, congested, tracked, intermediate", 1, nil, 0xf0),
  contents = field("contents", "INT contents"),
  packet = field("packet", "Start of the packet"),
}

dissect(report, function(from, info, tree)
  from:read(R.version, R.hardware, R.sequence)
  info.cols.info = "From node " .. from:read(R.node)
  while from:left() > 0 do
    local types, words, metadata_words = from:read(R.type, R.inner), from:read(R.words), from:read(R.metadata_words)
    from:read(R.flags)
    local contents = bits(types, 4, 4) == 1 and 8 + metadata_words * 4 or 0
    local packet = (words == 255 and from:left() or words * 4) - contents
    from:bytes(R.contents, contents)
    -- The packet is cut short, which IP's own dissector would call an error. Its INT is whole.
    local header = ({ [4] = packet > 0 and from.tvb(from.at, 1):uint() % 16 * 4, [5] = 40 })[types % 16]
    local start = from.at
    from:bytes(R.packet, packet)
    if header and packet >= header + 24 and from.tvb(start + header + 2, 2):uint() == int.prefs.port then
      local stack = start + header + 8
      int.dissector:call(from.tvb(stack, math.min(4 + from.tvb(stack + 1, 1):uint() * 4, from.at - stack)):tvb(), info, tree)
    end
  end
end)

-- Our own frames

local own, field = protocol("xorfabric", "xorfabric")
local kinds = { "Coded", "Recovery", "Follower", "Probe", "Acknowledgement", "Settlement", "Hello", "Credit", "Marker", "Progress", "Pause", "Trial", "Inquiry", "Objection" }
local X = {
  version = field("version", "Version", 1),
  kind = field("kind", "Kind", 1, kinds),
  turns = field("turns", "Turns", 1, nil, 0xf0),
  taken = field("turns_taken", "Turns taken", 1, nil, 0x0f),
  turn_lane = field("turn.lane", "Turn: lane", 2, nil, 0xe000),
  turn_port = field("turn.port", "Turn: port", 2, nil, 0x1fff),
  lane = field("lane", "Lane", 1),
  group = field("group", "Group", 4),
  drain = field("drain", "Code", 1, { [0] = "None: a detour", "XOR" }, 0x01),
  protected = field("protected", "Protected", 1, nil, 0x04),
  stamped = field("stamped", "Stamped", 1, nil, 0x08),
  marked = field("marked", "Marked as congested", 1, nil, 0x10),
  count = field("count", "Packets in the group", 1),
  index = field("index", "Position", 1),
  length = field("length", "Length", 2),
  path = field("path", "Path", 1),
  sequence = field("sequence", "Sequence number on the path", 4),
  spare = field("spare", "Spare capacity (kbit/s)", 4),
  held = field("held", "Held before this ACK (ns)", 4),
  losses = field("losses", "Losses", 1),
  bystanders = field("bystanders", "Has bystanders", 1),
  backed_up = field("backed_up", "Lanes that are backed up", 1),
  orphans = field("orphans", "Groups that lost their coded frame", 1),
  asks = field("asks", "Asks for an answer", 1, nil, 0x01),
  deaf = field("deaf", "Hears nothing", 1, nil, 0x02),
  has_card = field("has_card", "Has an identity", 1, nil, 0x04),
  accepts = field("accepts", "Accepts the receiver", 1, nil, 0x08),
  router = field("card.router", "Router", 2),
  fabric = field("card.fabric", "Hash of the tables"),
  life = field("card.life", "Sender's incarnation"),
  knows = field("card.knows", "Receiver's incarnation"),
  lanes = field("lanes", "Lanes", 1),
  limit = field("credit.limit", "May have sent (bytes)", 4),
  sent = field("credit.sent", "Has sent (bytes)", 4),
  ticks = field("ticks", "Ticks without progress", 1),
  opcode = field("pause.opcode", "Opcode", 2),
  paused = field("pause.lanes", "Lanes", 2),
  quanta = field("pause.quanta", "Quanta", 2),
  coded = field("coded", "Coded bytes"),
}
local span = { field("span.router", "Encoder's router", 2), field("span.port", "Encoder's port", 2), field("span.number", "Span", 1) }
local route = { X.path, X.sequence, X.spare }

local function each_lane(from, one)
  for _ = 1, 8 do from:read(one) end
end

local function read_piece(from, turns, is_coded, info, tree)
  read_all(from, span)
  from:read(X.lane)
  local group, flags = from:read(X.group), from:read(X.drain, X.protected, X.stamped, X.marked)
  local count, index, length = from:read(X.count), from:read(X.index), from:read(X.length)
  for number = 1, is_coded and bits(flags, 3, 1) * turns or 0 do
    from:group("INT of turn " .. number, 16, function(hop) read_hop(hop, 0xf000) end)
  end
  -- A detour's pieces are plain packets, and so are XOR's but for the coded one.
  if flags % 2 == 0 or not is_coded then
    ip:call(from:range(length):tvb(), info, tree)
  else
    from:bytes(X.coded, length)
  end
  info.cols.info:prepend(string.format("[%s piece %d, group %d of %d packets] ", kinds[is_coded and 1 or 2], index, group, count))
end

local bodies = {
  function(from, turns, info, tree) read_piece(from, turns, true, info, tree) end,
  function(from, turns, info, tree)
    read_all(from, route)
    read_piece(from, turns, false, info, tree)
  end,
  function(from, _, info, tree)
    from:read(X.group)
    local payload = from:range(from:read(X.length)):tvb()
    local next = payload:len() > 0 and payload(0, 1):uint() == 1 and own.dissector or ip
    next:call(payload, info, tree)
  end,
  function(from)
    read_all(from, route)
    read_all(from, span)
  end,
  function(from)
    read_all(from, span)
    for _ = 1, 4 do read_all(from, { X.sequence, X.spare, X.held }) end
    each_lane(from, X.group)
    read_all(from, { X.backed_up, X.orphans, X.losses, X.bystanders })
  end,
  function(from)
    read_all(from, span)
    each_lane(from, X.group)
  end,
  function(from)
    local flags = from:read(X.asks, X.deaf, X.has_card, X.accepts)
    from:read(X.lanes)
    if bits(flags, 2, 1) == 1 then
      from:read(X.router)
      for _, one in ipairs({ X.fabric, X.life, X.knows }) do from:bytes(one, 8) end
    end
  end,
  function(from)
    from:read(X.asks)
    local lanes = from:read(X.lanes)
    for lane = 0, 7 do
      if bits(lanes, lane, 1) == 1 then from:group("Lane " .. lane, 8, function(counts) read_all(counts, { X.limit, X.sent }) end) end
    end
  end,
  function(from)
    read_all(from, span)
    read_all(from, { X.lane, X.group })
  end,
  function(from)
    from:read(X.lanes)
    each_lane(from, X.ticks)
  end,
  function(from)
    read_all(from, { X.opcode, X.paused })
    each_lane(from, X.quanta)
  end,
  function() end,
  function() end,
  function() end,
}

dissect(own, function(from, info, tree)
  local version, kind, turns = from:read(X.version), from:read(X.kind), 0
  if version ~= 1 or not bodies[kind] then
    return from.tree:add_expert_info(PI_UNDECODED, PI_WARN, "Unknown version or kind")
  end
  info.cols.info = kind > 2 and kinds[kind] or ""
  if kind <= 6 or kind == 9 then
    turns = bits(from:read(X.turns, X.taken), 4, 4)
    for _ = 1, turns do from:read(X.turn_lane, X.turn_port) end
  end
  bodies[kind](from, turns, info, tree)
end)

-- The shims between adapters

local repair, field = protocol("xorfabric_repair", "xorfabric repair")
local P = {
  flow = field("flow", "Flow's hash", 2),
  segment = field("segment", "Segment, or the loss in 65,536ths", 2),
  kind = field("kind", "Kind", 1, { [0] = "Data", "Repair", "Report", "Data that met congestion" }, 0xc0),
  index = field("index", "Position or row", 1, nil, 0x3f),
  protocol = field("protocol", "Original protocol, or the packets in the segment", 1),
  rows = field("rows", "Repair packets", 2, nil, 0xf000),
  sequence = field("sequence", "Sequence number", 2, nil, 0x0fff),
  coded = field("coded", "Coded bytes"),
}

dissect(repair, function(from, info, tree)
  read_all(from, { P.flow, P.segment })
  local kind, number = bits(from:read(P.kind, P.index), 6, 2), from:read(P.protocol)
  from:read(P.rows, P.sequence)
  info.cols.info = ({ "Repair packet", "Report of loss" })[kind] or ""
  if kind == 0 or kind == 3 then inner(from, number, info, tree) else from:bytes(P.coded, from:left()) end
end)

local parity, field = protocol("xorfabric_parity", "xorfabric parity")
local PARITY, REPORT = 2, 3
local S = {
  kind = field("kind", "Kind", 1, { [0] = "Data", "Copy", "Parity", "Report" }, 0xc0),
  index = field("index", "Position, packets in the segment, or the silent path", 1, nil, 0x3f),
  protocol = field("protocol", "Original protocol", 1),
  ecn = field("ecn", "ECN as it left", 1, nil, 0xc0),
  path = field("path", "Path", 1, nil, 0x3f),
  ttl = field("ttl", "TTL as it left", 1),
  sequence = field("sequence", "Sequence number", 4),
  room = field("room", "Room for turns", 1),
  left = field("left", "Turns left", 1),
  turn_lane = field("turn.lane", "Turn: routing lane", 2, nil, 0xe000),
  turn_port = field("turn.port", "Turn: port", 2, nil, 0x1fff),
  coded = field("coded", "Coded bytes"),
}

dissect(parity, function(from, info, tree)
  local kind, number = bits(from:read(S.kind, S.index), 6, 2), from:read(S.protocol)
  from:read(S.ecn, S.path)
  read_all(from, { S.ttl, S.sequence })
  local room = from:read(S.room)
  from:read(S.left)
  for _ = 1, room do from:read(S.turn_lane, S.turn_port) end
  info.cols.info = ({ [PARITY] = "Parity", [REPORT] = "Report of a silent path" })[kind] or ""
  if kind < PARITY then inner(from, number, info, tree) else from:bytes(S.coded, from:left()) end
end)

local order, field = protocol("xorfabric_order", "xorfabric order")
local order_protocol = field("protocol", "Original protocol", 1)
local order_age = field("age", "Code of the age", 4, nil, 0xffc00000)
local order_sequence = field("sequence", "Sequence number", 4, nil, 0x003fffff)

dissect(order, function(from, info, tree)
  local number = from:read(order_protocol)
  from:read(order_age, order_sequence)
  inner(from, number, info, tree)
end)

-- Declares the fields of a link's report, and returns the function that reads one.
local function link_report(field)
  local id = field("link.id", "Link: 67 times the router, plus the port", 2, nil, 0xfff0)
  local rest = {
    field("link.rate", "Rate (5 bits of exponent, 4 of fraction, in kbit/s)", 2, nil, 0x0ff8),
    field("link.queue", "Queue depth (5 bits of exponent, 4 of fraction, in 64 bytes)", 2, nil, 0x07fc),
    field("link.could", "Could have sent (256 bytes)", 3, nil, 0x03fffe),
    field("link.unused", "Has left unused (256 bytes)", 3, nil, 0x01ffff),
  }
  return function(from)
    from:group("Link", 8, function(link)
      link:read(id)
      for _, one in ipairs(rest) do link:read_on(one) end
    end)
  end
end

local hpcc, field = protocol("xorfabric_hpcc", "xorfabric HPCC telemetry")
local H = { protocol = field("protocol", "Original protocol", 1), filled = field("filled", "Filled slots", 1), empty = field("empty", "Empty slot") }
local read_slot = link_report(field)

dissect(hpcc, function(from, info, tree)
  local number, filled = from:read(H.protocol), from:read(H.filled)
  for _ = 1, filled do read_slot(from) end
  -- The header does not give its length. But empty slots are zeros, and no header that can follow starts with eight.
  while from:left() >= 8 and from.tvb(from.at, 8):uint64() == UInt64(0) do from:bytes(H.empty, 8) end
  inner(from, number, info, tree)
end)

-- Declares the fields of the measurement that follows an ACK or a CNP, and returns the function that reads it.
local function measurement(field)
  local delay, read_link = field("queueing_delay", "Queueing delay (ns)", 4), link_report(field)
  return function(from)
    from:read(delay)
    while from:left() > 0 do read_link(from) end
  end
end

local rate, field = protocol("xorfabric_rate", "xorfabric rate control")
local C = {
  flow = field("flow", "Flow's hash", 2),
  feedback = field("feedback", "Is feedback", 1, nil, 0x80),
  signal = field("signal", "Asks for an ACK, or echoes an ECN mark", 1, nil, 0x40),
  ecn = field("ecn", "Original ECN", 1, nil, 0x03),
  protocol = field("protocol", "Original protocol", 1),
}
local ticket = { field("host", "Host", 2), field("ttl", "TTL as it left", 1), field("stamp", "When it left (ns)", 5), field("sequence", "Bytes sent", 4) }
local read_rate_measurement = measurement(field)

dissect(rate, function(from, info, tree)
  from:read(C.flow)
  local flags, number = from:read(C.feedback, C.signal, C.ecn), from:read(C.protocol)
  read_all(from, ticket)
  if flags < 0x80 then return inner(from, number, info, tree) end
  info.cols.info = bits(flags, 6, 1) == 1 and "ACK with ECN echo (CNP)" or "ACK"
  read_rate_measurement(from)
end)

-- Generated traffic. Its ports are other protocols' too, so all else is left to those.

local flow, field = protocol("xorfabric_flow", "xorfabric reliable flow")
local FLOW_VERSION, GO_BACK_N, ACK, MARKED_ACK = 0x20, 0, 5, 6
local flow_kinds = {
  [0] = "Data", "Data that asks for an ACK", "Trimmed", "Message to the receiver", "Message to the sender", "ACK", "ACK with ECN echo (CNP)",
  "Trimmed at the last hop",
}
local opcodes = { [0] = "Data", "Data that asks for an ACK", "ACK", "NAK", "Probe", "Last data" }
local F = {
  version = field("version", "Version", 1),
  kind = field("kind", "Kind", 1, flow_kinds, 0xf0),
  transport = field("transport", "Transport", 1, { [GO_BACK_N] = "Go-back-N" }, 0x0f),
  header_length = field("header_length", "Length of the transport's header", 1),
  traffic = field("traffic", "Traffic", 2, nil, 0xfffe),
  flow = field("flow", "Flow", 4, nil, 0x01ffffff),
  sent = field("sent", "When the data left (ns)", 6),
  header = field("header", "Transport's header"),
  opcode = field("opcode", "Opcode", 1, opcodes, 0xe0),
  pass = field("pass", "Times gone back", 1, nil, 0x1f),
  sequence = field("sequence", "Sequence number (PSN)", 3),
  payload = field("payload", "Payload"),
}
local read_flow_measurement = measurement(field)

flow.prefs.uet = Pref.uint("Number of uet", 1, "Transports other than go-back-N are numbered from 1, in the order of their names")
local UET_DATA, UET_PROBE, UET_ACK, UET_NACK, UET_PULL = 0, 1, 2, 3, 4
local uet_opcodes = { [0] = "Data", "Probe", "ACK", "NACK", "Pull" }
local U = {
  opcode = field("uet.opcode", "Opcode", 1, uet_opcodes, 0xe0),
  attempt = field("uet.attempt", "Earlier transmissions", 1, nil, 0x18),
  asks = field("uet.asks", "Requests an ACK (AR)", 1, nil, 0x01),
  last = field("uet.last", "Last packet", 1, nil, 0x02),
  names_packet = field("uet.names_packet", "The PSN is valid", 1, nil, 0x01),
  answers_probe = field("uet.answers_probe", "Answers a probe", 1, nil, 0x02),
  missing = field("uet.missing", "The packet is missing", 1, nil, 0x04),
  last_hop = field("uet.last_hop", "Trimmed at the last hop", 1, nil, 0x01),
  marked = field("uet.marked", "ECN echo", 1, nil, 0x02),
  psn = field("uet.psn", "Sequence number (PSN)", 3),
  target = field("uet.target", "Pull target (256 bytes)", 3),
  credit = field("uet.credit", "Credit (256 bytes)", 3),
  cumulative = field("uet.cumulative", "First missing PSN", 3),
  sack_base = field("uet.sack_base", "PSN of the SACK's lowest bit", 3),
  sack = field("uet.sack", "SACK"),
}
local uet_flags = {
  [UET_DATA] = { U.asks, U.last },
  [UET_PROBE] = { U.names_packet },
  [UET_ACK] = { U.names_packet, U.answers_probe, U.missing },
  [UET_NACK] = { U.last_hop, U.marked },
}

local function read_uet(header, info)
  local opcode = bits(header:read(U.opcode, U.attempt), 5, 3)
  for _, flag in ipairs(uet_flags[opcode] or {}) do header:read_on(flag) end
  local number = header:read(opcode == UET_PULL and U.credit or U.psn)
  info.cols.info:append(string.format(" [%s %d]", uet_opcodes[opcode] or "Unknown", number))
  if opcode == UET_ACK then header:read(U.cumulative) end
  if header:left() > 0 then header:read(opcode == UET_ACK and U.sack_base or U.target) end
  header:bytes(U.sack, header:left())
end

dissect(flow, function(from, info)
  from:read(F.version)
  local both, header_length = from:read(F.kind, F.transport), from:read(F.header_length)
  local kind, transport = bits(both, 4, 4), bits(both, 0, 4)
  from:read(F.traffic)
  info.cols.info = string.format("Flow %d: %s", bits(from:read_on(F.flow), 0, 25), flow_kinds[kind] or "Unknown")
  from:read(F.sent)
  if transport == GO_BACK_N then
    from:group("Go-back-N", header_length, function(header)
      local opcode = bits(header:read(F.opcode, F.pass), 5, 3)
      info.cols.info:append(string.format(" [%s, PSN %d]", opcodes[opcode] or "Unknown", header:read(F.sequence)))
    end)
  elseif transport == flow.prefs.uet then
    from:group("UET", header_length, function(header) read_uet(header, info) end)
  else
    from:bytes(F.header, header_length)
  end
  if (kind == ACK or kind == MARKED_ACK) and from:left() > 0 then
    read_flow_measurement(from)
  else
    from:bytes(F.payload, from:left())
  end
end)

local probe, field = protocol("xorfabric_traffic", "xorfabric traffic")
local probe_header = { field("sequence", "Sequence number", 8), field("due", "When it was due (ns)", 8) }
local filler = field("filler", "Filler")

dissect(probe, function(from, info)
  info.cols.info = "Traffic " .. info.dst_port - 20000
  read_all(from, probe_header)
  from:bytes(filler, from:left())
end)

local reduction, field = protocol("xorfabric_reduction", "xorfabric in-network collective")
local reduction_kinds = { [0] = "Partial sum", "Total", "Request" }
local N = {
  version = field("version", "Version", 1),
  kind = field("kind", "Kind", 1, reduction_kinds),
  rest = { field("traffic", "Traffic", 2), field("chunk", "Chunk", 8), field("tree", "Hash of the tree", 4), field("ranks", "Ranks in the sum", 2) },
  words = field("words", "Words"),
}

dissect(reduction, function(from, info)
  from:read(N.version)
  info.cols.info = reduction_kinds[from:read(N.kind)] or "Unknown"
  read_all(from, N.rest)
  from:bytes(N.words, from:left())
end)

local chooser, earlier = Proto("xorfabric_udp", "xorfabric's UDP"), {}

function chooser.dissector(tvb, info, tree)
  local is_between_hosts = tostring(info.src):find("^198%.18%.") and tostring(info.dst):find("^198%.18%.")
  local is_flow = info.dst_port == 4791 and tvb:len() > 0 and tvb(0, 1):uint() == FLOW_VERSION
  local chosen = is_between_hosts and (is_flow and flow or info.src_port >= 10000 and info.dst_port == info.src_port + 10000 and probe)
  local next = chosen and chosen.dissector or info.dst_port == int.prefs.port and int.dissector or earlier[info.match_uint]
  return next and next:call(tvb, info, tree) or 0
end

local function take_port(port)
  earlier[port] = udp_ports:get_dissector(port)
  udp_ports:add(port, chooser)
end

take_port(4791)
for port = 10000, 19999 do take_port(port) end

local function follow_port(proto)
  local port = proto.prefs.port
  udp_ports:add(port, proto)
  function proto.prefs_changed()
    udp_ports:remove(port, proto)
    port = proto.prefs.port
    udp_ports:add(port, proto)
  end
end

follow_port(int)
follow_port(report)
DissectorTable.get("ethertype"):add(0x88b5, own)
ip_protocols:add(61, hpcc)
ip_protocols:add(63, order)
ip_protocols:add(68, parity)
udp_ports:add(4792, reduction)
ip_protocols:add(253, repair)
ip_protocols:add(254, rate)
