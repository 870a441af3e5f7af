//! Reads and writes SOAP as plain text, which is all that the front needs.

use crate::http::{Request, Response};

/// The text of the first such element.
pub fn field<'a>(xml: &'a str, name: &str) -> &'a str {
    elements(xml, name)
        .first()
        .and_then(|whole| whole.split_once('>')?.1.rsplit_once('<'))
        .map_or("", |(text, _)| text)
}

/// For elements that never hold one of their own name.
pub fn elements<'a>(xml: &'a str, name: &str) -> Vec<&'a str> {
    let open = format!("<{name}");
    let close = format!("</{name}>");
    let starts = xml
        .match_indices(&open)
        .map(|(at, _)| &xml[at..])
        .filter(|rest| rest[open.len()..].starts_with([' ', '>']));
    starts.filter_map(|rest| Some(&rest[..rest.find(&close)? + close.len()])).collect()
}

/// The SOAP method, or else the HTTP method and the path.
pub fn method(request: &Request) -> String {
    let body = String::from_utf8_lossy(&request.body);
    let call = body.split_once("Body><").and_then(|(_, rest)| rest.split([' ', '>']).next());
    call.map_or_else(|| format!("{} {}", request.method, request.target), String::from)
}

pub fn reply(method: &str, returned: &str) -> Response {
    let body = format!(
        r#"<s:Envelope xmlns:s="http://schemas.xmlsoap.org/soap/envelope/" xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"><s:Body><{method}Response xmlns="urn:vim25">{returned}</{method}Response></s:Body></s:Envelope>"#
    );
    Response { status: 200, reason: "OK".into(), body: body.into(), ..Response::default() }
}

pub fn fault(kind: &str, fields: &str) -> Response {
    let body = format!(
        r#"<s:Envelope xmlns:s="http://schemas.xmlsoap.org/soap/envelope/" xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"><s:Body><s:Fault><faultcode>ServerFaultCode</faultcode><faultstring>Refused.</faultstring><detail><{kind}Fault xmlns="urn:vim25" xsi:type="{kind}">{fields}</{kind}Fault></detail></s:Fault></s:Body></s:Envelope>"#
    );
    Response { status: 500, reason: "Fault".into(), body: body.into(), ..Response::default() }
}

/// Another call in the session of `request`.
pub fn in_session_of(request: &Request, method: &str, arguments: &str) -> Request {
    let body = format!(
        r#"<s:Envelope xmlns:s="http://schemas.xmlsoap.org/soap/envelope/" xmlns:xsd="http://www.w3.org/2001/XMLSchema" xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"><s:Body><{method} xmlns="urn:vim25">{arguments}</{method}></s:Body></s:Envelope>"#
    );
    Request { body: body.into(), ..request.clone() }
}
