"""Edit the properties of an XMP packet by namespace, whatever its prefixes and RDF syntax."""

from collections.abc import Callable, Iterator, Mapping
from xml.dom import minidom
from xml.parsers.expat import ExpatError

RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
TIFF_NAMESPACE = "http://ns.adobe.com/tiff/1.0/"
EMPTY_PACKET = (
    f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{RDF}">'
    '<rdf:Description rdf:about=""/></rdf:RDF></x:xmpmeta>'
).encode()
type Property = minidom.Attr | minidom.Element


def parse_packet(xmp: bytes) -> minidom.Document | None:
    """Return the document, or None if `xmp` is not well-formed XML."""
    try:
        return minidom.parseString(xmp.strip(b"\0 \n"))
    except ExpatError:
        return None


def serialize_packet(document: minidom.Document) -> bytes:
    return "\n".join(node.toxml() for node in document.childNodes).encode()


def iter_properties(parent: minidom.Document | minidom.Element) -> Iterator[Property]:
    """Yield every property and structure field inside `parent`: attributes and elements."""
    if isinstance(parent, minidom.Element):
        yield from list(parent.attributes.values())
    for child in list(parent.childNodes):
        if isinstance(child, minidom.Element):
            yield child
            yield from iter_properties(child)


def find_properties(
    parent: minidom.Document | minidom.Element, namespace: str, name: str
) -> list[Property]:
    return [
        node
        for node in iter_properties(parent)
        if (node.namespaceURI, node.localName) == (namespace, name)
    ]


def get_value(node: Property) -> str:
    return "".join(child.data for child in node.childNodes if isinstance(child, minidom.Text))


def set_value(node: Property, value: str) -> None:
    if isinstance(node, minidom.Attr):
        node.value = value
    elif isinstance(node.firstChild, minidom.Text):
        node.firstChild.data = value


def remove_properties(document: minidom.Document, predicate: Callable[[str, str], bool]) -> bool:
    """Remove properties for which `predicate(namespace, name)` holds; return whether any did."""
    nodes = [
        node
        for node in iter_properties(document)
        if predicate(node.namespaceURI or "", node.localName or "")
    ]
    for node in nodes:
        if isinstance(node, minidom.Attr) and node.ownerElement:
            node.ownerElement.removeAttributeNode(node)
        elif isinstance(node, minidom.Element) and node.parentNode:
            node.parentNode.removeChild(node)
    return bool(nodes)


def add_properties(
    xmp: bytes | None, namespaces: Mapping[str, str], *, attributes: str = "", elements: str = ""
) -> bytes:
    """Add XML `attributes` and `elements` to the first description of `xmp`, or to a new packet.

    `namespaces` maps their prefixes to URIs.
    """
    document = parse_packet(xmp or b"")
    if not (document and document.getElementsByTagNameNS(RDF, "Description")):
        document = minidom.parseString(EMPTY_PACKET)
    description = document.getElementsByTagNameNS(RDF, "Description")[0]
    declarations = " ".join(f'xmlns:{prefix}="{uri}"' for prefix, uri in namespaces.items())
    addition = minidom.parseString(f"<a {declarations} {attributes}>{elements}</a>").documentElement
    assert addition is not None
    for name, value in addition.attributes.items():
        description.setAttribute(name, value)
    for child in list(addition.childNodes):
        description.appendChild(child)
    return serialize_packet(document)
