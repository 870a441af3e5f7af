//! A web server for images, in plain HTTP.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;

use anyhow::Result;
use parking_lot::Mutex;

use super::Request;

#[derive(Clone)]
pub enum Page {
    File(PathBuf),
    /// Sends half of the file, and hangs up.
    Cut(PathBuf),
    /// Sends half of the file, and then nothing until the client hangs up.
    Stalled(PathBuf),
    Redirect(String),
    /// With the status 200.
    Text(&'static str),
}

#[derive(Clone)]
pub struct FileServer {
    address: SocketAddr,
    pages: Arc<Mutex<HashMap<String, Page>>>,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl FileServer {
    pub fn start() -> Result<Self> {
        let listener = TcpListener::bind((crate::ADDRESS, 0))?;
        let server = Self {
            address: listener.local_addr()?,
            pages: Arc::default(),
            requests: Arc::default(),
        };
        let shared = server.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let server = shared.clone();
                thread::spawn(move || server.answer(stream));
            }
        });
        Ok(server)
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    /// Returns its URL.
    pub fn put(&self, path: &str, page: Page) -> String {
        self.pages.lock().insert(path.into(), page);
        self.url(path)
    }

    pub fn requests_for(&self, path: &str) -> Vec<Request> {
        self.requests.lock().iter().filter(|request| request.target == path).cloned().collect()
    }

    fn answer(&self, mut stream: TcpStream) -> Result<()> {
        let request = Request::read(&mut BufReader::new(&stream))?;
        let page = self.pages.lock().get(&request.target).cloned();
        self.requests.lock().push(request);
        let mut head = |status: &str, length: u64| {
            write!(
                stream,
                "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n"
            )
        };
        match &page {
            None => head("404 Not Found", 0)?,
            Some(Page::Redirect(url)) => head(&format!("302 Found\r\nLocation: {url}"), 0)?,
            Some(Page::Text(text)) => head("200 OK", text.len() as u64)
                .and_then(|()| stream.write_all(text.as_bytes()))?,
            Some(page @ (Page::File(path) | Page::Cut(path) | Page::Stalled(path))) => {
                let file = File::open(path)?;
                let length = file.metadata()?.len();
                head("200 OK", length)?;
                let sent = if matches!(page, Page::File(_)) { length } else { length.div_ceil(2) };
                io::copy(&mut BufReader::with_capacity(1 << 20, file.take(sent)), &mut stream)?;
                if matches!(page, Page::Stalled(_)) {
                    io::copy(&mut stream, &mut io::sink())?;
                }
            }
        }
        Ok(())
    }
}
