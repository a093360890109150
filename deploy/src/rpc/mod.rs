//! RPC between xorfabric's processes: HTTP on Unix sockets or over mutual TLS, and persistent channels.

pub mod channel;
pub mod daemon;
pub mod endpoint;
pub mod http;
pub mod tls;
