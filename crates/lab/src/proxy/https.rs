//! The proxy in front of an HTTPS server. It shows the lab's certificate.

use std::net::{SocketAddr, TcpListener, TcpStream};

use anyhow::Result;

use super::{Call, Loss, Proxy};
use crate::http::{Request, Response, Service, serve};

struct Relay<F> {
    proxy: Proxy,
    classify: fn(&Request) -> Call,
    forward: F,
}

impl Proxy {
    pub fn https(
        classify: fn(&Request) -> Call,
        forward: impl Fn(Request) -> Result<Response> + Send + Sync + 'static,
    ) -> Result<(Self, SocketAddr)> {
        let (listener, proxy) = (TcpListener::bind("127.0.0.1:0")?, Self::default());
        let address = listener.local_addr()?;
        serve(listener, Relay { proxy: proxy.clone(), classify, forward })?;
        Ok((proxy, address))
    }
}

impl<F: Fn(Request) -> Result<Response> + Send + Sync + 'static> Service for Relay<F> {
    fn accepts(&self, _: &TcpStream) -> bool {
        !self.proxy.is_cut()
    }

    fn answer(&self, request: Request) -> Option<Response> {
        if self.proxy.is_cut() {
            return None;
        }
        let loss = self.proxy.count((self.classify)(&request));
        let response = (loss != Some(Loss::Request)).then(|| (self.forward)(request));
        if loss.is_some() {
            self.proxy.cut();
        }
        response?.ok().filter(|_| !self.proxy.is_cut())
    }
}
