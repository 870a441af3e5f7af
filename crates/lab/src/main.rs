//! The demo, the benchmark and the release check. `make` runs them inside the lab.

mod bench;
mod demo;
mod smoke;

use anyhow::{Result, bail};

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", binary] => demo::serve(binary.into()),
        ["demo"] => demo::show(),
        ["bench", binary, word] => bench::run(binary.as_ref(), word),
        ["live", settings, command @ ..] => banlieue_lab::live::run(settings.as_ref(), command),
        ["smoke", binary] => smoke::run(binary.as_ref()),
        _ => bail!("use make demo, make bench, make test-live or make release-check"),
    }
}
