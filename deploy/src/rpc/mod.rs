//! How xorfabric's processes talk to each other: HTTP on Unix sockets or over mutual TLS, and lasting channels.

pub mod channel;
pub mod daemon;
pub mod endpoint;
pub mod http;
pub mod tls;
