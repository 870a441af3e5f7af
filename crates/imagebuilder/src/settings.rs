//! The role's own flags.

use k8s_openapi::api::core::v1::Toleration;

#[derive(Clone, Debug, clap::Args)]
pub struct Settings {
    /// The namespace of builds, import Jobs and the Secrets that a VMImage names
    #[arg(
        long,
        env = "BANLIEUE_BUILD_NAMESPACE",
        value_name = "NAMESPACE",
        default_value = "banlieue-imagebuild"
    )]
    pub build_namespace: String,

    /// A label that the nodes for builds and import Jobs must have; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
    pub build_node_selector: Vec<(String, String)>,

    /// A taint that they tolerate; may be repeated
    #[arg(long, value_name = "KEY[=VALUE][:EFFECT]", value_parser = toleration)]
    pub build_toleration: Vec<Toleration>,

    /// An image with a shell, which copies an ISO's overlay into place
    #[arg(
        long,
        env = "BANLIEUE_BUILD_IMPORTER_IMAGE",
        value_name = "IMAGE",
        default_value = "busybox:1.36"
    )]
    pub build_importer_image: String,

    /// A Secret in the build namespace for pulling images; may be repeated
    #[arg(long, value_name = "NAME")]
    pub build_importer_image_pull_secret: Vec<String>,

    /// The image for the import Jobs of Providers that have no ProviderClass
    #[arg(long, env = "BANLIEUE_PROVIDER_IMAGE", value_name = "IMAGE")]
    pub provider_image: Option<String>,
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("write KEY=VALUE")
}

fn toleration(text: &str) -> Result<Toleration, &'static str> {
    let (taint, effect) =
        text.split_once(':').map_or((text, None), |(taint, effect)| (taint, Some(effect)));
    let (key, value) =
        taint.split_once('=').map_or((taint, None), |(key, value)| (key, Some(value)));
    if effect
        .is_some_and(|effect| !["NoSchedule", "PreferNoSchedule", "NoExecute"].contains(&effect))
    {
        return Err("the effect must be NoSchedule, PreferNoSchedule or NoExecute");
    }
    Ok(Toleration {
        key: Some(key.into()),
        operator: Some(if value.is_some() { "Equal" } else { "Exists" }.into()),
        value: value.map(Into::into),
        effect: effect.map(Into::into),
        toleration_seconds: None,
    })
}
