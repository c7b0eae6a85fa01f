"""Models of how kinds of server turn a path into the name of a resource.

They share no code with `policies.paths`, against which they are checked.
"""

import posixpath
from urllib.parse import unquote


def _resolved(path):
    return posixpath.normpath("/" + path.lstrip("/"))


def literal(path):
    """An object store, or a router that matches before it decodes."""
    return "/".join(unquote(segment).replace("/", "%2F") for segment in path.split("/"))


def nginx(path):
    return _resolved(unquote(path))


def tomcat(path):
    return nginx("/".join(segment.partition(";")[0] for segment in path.split("/")))


def iis(path):
    names = (name.rstrip(" ") for name in unquote(path).replace("\\", "/").split("/"))
    return _resolved("/".join(n if n == ".." else n.rstrip(". ") for n in names)).lower()


def tomcat_behind_nginx(path):
    """`proxy_pass $uri` sends the decoded path on, to be parsed anew."""
    return tomcat(nginx(path).partition("?")[0].partition("#")[0])


SERVERS = (literal, nginx, tomcat, iis, tomcat_behind_nginx)
