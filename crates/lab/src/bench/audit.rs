//! Follows what service accounts ask of the API server. A watch would add to the load it measures.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use banlieue_lab::cluster::Cluster;
use banlieue_lab::kubectl::text;
use banlieue_lab::wait_timeout;
use serde_json::Value;

const POLL: Duration = Duration::from_millis(2);

pub struct Audit {
    log: BufReader<File>,
    line: String,
}

impl Audit {
    /// Begins at the present.
    pub fn follow(cluster: &Cluster) -> Result<Self> {
        let mut log = File::open(cluster.folder.join("audit.log"))?;
        log.seek(SeekFrom::End(0))?;
        Ok(Self { log: BufReader::new(log), line: String::new() })
    }

    /// The requests up to the `count`th that is `wanted`.
    pub fn until(&mut self, count: usize, wanted: &str) -> Result<Vec<String>> {
        let mut requests = Vec::new();
        let mut seen = 0;
        let mut last = Instant::now();
        while seen < count {
            match self.next()? {
                Some(request) => {
                    seen += usize::from(request == wanted);
                    requests.push(request);
                    last = Instant::now();
                }
                None => std::thread::sleep(POLL),
            }
            ensure!(last.elapsed() < wait_timeout(), "only {seen} of {count} times {wanted}");
        }
        Ok(requests)
    }

    /// The requests from the last one read until `span` from now.
    pub fn during(&mut self, span: Duration) -> Result<Vec<String>> {
        std::thread::sleep(span);
        std::iter::from_fn(|| self.next().transpose()).collect()
    }

    /// The next request but a watch, as in `update virtualmachines/status 200`.
    fn next(&mut self) -> Result<Option<String>> {
        loop {
            self.log.read_line(&mut self.line)?;
            if !self.line.ends_with('\n') {
                return Ok(None);
            }
            let entry: Value =
                serde_json::from_str(&std::mem::take(&mut self.line)).unwrap_or_default();
            let verb = text(&entry["verb"]);
            let object = &entry["objectRef"];
            let subresource = object["subresource"].as_str().map(|name| format!("/{name}"));
            if !["watch", ""].contains(&&*verb) {
                let resource = text(&object["resource"]);
                let code = &entry["responseStatus"]["code"];
                return Ok(Some(format!(
                    "{verb} {resource}{} {code}",
                    subresource.unwrap_or_default()
                )));
            }
        }
    }
}
