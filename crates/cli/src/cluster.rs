//! The connection to Kubernetes, configured with kubectl's flags.

use std::path::PathBuf;

use anyhow::{Context, Result};
use banlieue_controller::{Objects, Preview, Previewer};
use banlieue_runtime::Manager;
use banlieue_runtime::objects::Object;
use k8s_openapi::NamespaceResourceScope;
use kube::api::ListParams;
use kube::{Api, ResourceExt};

use crate::Backends;
use crate::names::suggestion;

#[derive(clap::Args)]
pub struct Flags {
    /// The kubeconfig file. By default, KUBECONFIG or ~/.kube/config
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context, if not its current one
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The namespace, if not the context's
    #[arg(short, long, value_name = "NAME")]
    pub namespace: Option<String>,
}

pub struct Cluster {
    pub manager: Manager,
    pub namespace: String,
}

impl Flags {
    pub async fn connect(&self) -> Result<Cluster> {
        let manager =
            Manager::for_command(self.kubeconfig.as_deref(), self.context.as_deref()).await?;
        let namespace =
            self.namespace.clone().unwrap_or_else(|| manager.client.default_namespace().into());
        Ok(Cluster { manager, namespace })
    }
}

impl Cluster {
    pub fn api<K: Object<Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        self.manager.api(&self.namespace)
    }

    /// `name` may be written as kubectl prints it, after its kind and a slash.
    pub async fn get<K: Object<Scope = NamespaceResourceScope>>(&self, name: &str) -> Result<K> {
        let (prefix, name) = name.split_once('/').unwrap_or(("vm", name));
        let kind = prefix.split('.').next().unwrap_or_default().to_lowercase();
        anyhow::ensure!(
            ["vm", "vmpool", &K::kind(&()).to_lowercase()].contains(&kind.trim_end_matches('s')),
            "{prefix} is not the kind {}; if it is a namespace, pass it with -n",
            K::kind(&())
        );
        if !name.is_empty()
            && let Some(found) = self.api().get_opt(name).await?
        {
            return Ok(found);
        }
        let others: Vec<_> = list(self.api::<K>()).await?.iter().map(K::name_any).collect();
        let hint = suggestion(name, others.iter().map(String::as_str));
        anyhow::bail!("namespace {} has no {} {name}{hint}", self.namespace, K::kind(&()))
    }

    /// `None` stands for every namespace.
    pub async fn list_in<K: Object<Scope = NamespaceResourceScope>>(
        &self,
        namespaces: &[Option<String>],
    ) -> Result<Vec<K>> {
        let mut all = Vec::new();
        for namespace in namespaces {
            all.extend(
                list(
                    namespace
                        .as_ref()
                        .map_or_else(|| self.manager.served(), |name| self.manager.api(name)),
                )
                .await?,
            );
        }
        Ok(all)
    }

    /// Every object that the controller's decisions depend on, except the machines.
    pub async fn objects(&self, namespaces: &[Option<String>]) -> Result<Objects> {
        let provider_classes = async {
            match list(self.manager.cluster_api()).await {
                // Without them, only a class that is not named after its backend is unknown.
                Err(error) if is_forbidden(&error) => Ok(Vec::new()),
                listed => listed,
            }
        };
        let (vms, providers, volumes, classes, images, provider_classes) = tokio::try_join!(
            self.list_in(namespaces),
            self.list_in(namespaces),
            self.list_in(namespaces),
            list(self.manager.cluster_api()),
            list(self.manager.cluster_api()),
            provider_classes,
        )?;
        Ok(Objects { vms, classes, images, providers, provider_classes, volumes })
    }

    pub async fn preview(
        &self,
        backends: &Backends,
        namespaces: &[Option<String>],
        objects: Objects,
    ) -> Result<Preview> {
        let mut previewer = Previewer::new(&self.manager, objects);
        for driver in &backends.0 {
            driver.add_machines(self, namespaces, &mut previewer).await?;
        }
        Ok(previewer.finish())
    }
}

async fn list<K: Object>(api: Api<K>) -> Result<Vec<K>> {
    match api.list(&ListParams::default()).await {
        Err(kube::Error::Api(status)) if status.code == 404 => None.with_context(|| {
            format!("the cluster has no kind {}; install banlieue there", K::kind(&()))
        }),
        listed => Ok(listed?.items),
    }
}

pub fn is_forbidden(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 403)
}

pub fn describe(error: &anyhow::Error) -> String {
    match error.downcast_ref() {
        Some(kube::Error::Api(status)) => status.message.trim().into(),
        Some(_) => format!(
            "the API server does not answer ({}); check the kubeconfig and its context",
            error.root_cause()
        ),
        None => format!("{error:#}"),
    }
}
