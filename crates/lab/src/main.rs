//! The demo and the benchmark. `make` runs them inside the lab.

mod bench;
mod demo;

use anyhow::{Result, bail};

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", binary] => demo::serve(binary.into()),
        ["demo"] => demo::show(),
        ["bench", binary] => bench::run(binary.into()),
        _ => bail!("use make demo or make bench"),
    }
}
