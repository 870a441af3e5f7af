//! Finds the API server, and the proxy that leads to it, as kubectl does.

use std::net::IpAddr;
use std::path::Path;

use hyper::Uri;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};

use crate::StartError;

pub async fn connect(path: Option<&Path>, context: Option<&str>) -> Result<Client, StartError> {
    // A syntax error goes on to quote the file, with its credentials.
    let unusable =
        |error: &dyn ToString| StartError::Kubeconfig(error.to_string().lines().take(1).collect());
    let file = path.map_or_else(Kubeconfig::read, Kubeconfig::read_from);
    let own_proxy = file.as_ref().ok().and_then(|file| proxy_in(file, context));
    let mut config = if path.is_none() && context.is_none() {
        Config::infer().await.map_err(|error| unusable(&error))?
    } else {
        let options = KubeConfigOptions { context: context.map(Into::into), ..Default::default() };
        let file = file.map_err(|error| unusable(&error))?;
        Config::from_custom_kubeconfig(file, &options).await.map_err(|error| unusable(&error))?
    };
    // NO_PROXY does not apply to the kubeconfig's own proxy, and HTTPS_PROXY not to this machine.
    let inherited = config.proxy_url.take().filter(|_| !is_loopback(&config.cluster_url));
    if let Some(proxy) = own_proxy.or(inherited.map(|proxy| proxy.to_string())) {
        let proxy = if proxy.contains("://") { proxy } else { format!("http://{proxy}") };
        config.proxy_url = Some(proxy.parse().map_err(|error| unusable(&error))?);
    }
    Client::try_from(config).map_err(|error| unusable(&error))
}

fn proxy_in(file: &Kubeconfig, context: Option<&str>) -> Option<String> {
    let name = context.or(file.current_context.as_deref())?;
    let context = file.contexts.iter().find(|it| it.name == name)?.context.as_ref()?;
    let cluster = file.clusters.iter().find(|it| it.name == context.cluster)?.cluster.as_ref()?;
    cluster.proxy_url.clone().filter(|url| !url.is_empty())
}

fn is_loopback(url: &Uri) -> bool {
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}
