"""Serves one Java mutant after another from a single JVM, each in a class loader of its own.

A file named `order` in the folder says what to do before the next request: the path of a source to
compile and load, or `junit`. A file named `done` then says whether that went well.
"""

import shutil
from pathlib import Path

import jpype

from parity_tests.processes.jvm import java_class

OWN_TESTS = [f"ampparity.amp.{name}Test" for name in ("Autocast", "GradScaler", "Guards")]


class Host:
    def __init__(self, folder, bridge, compiler):
        self.folder, self.bridge, self.compiler = folder, bridge, compiler
        self.classes, self.built = folder / "classes", folder / "java/amp/target"
        self.load("")

    def load(self, source):
        shutil.rmtree(self.classes, ignore_errors=True)
        self.classes.mkdir()
        path = [self.classes, self.built / "classes", self.built / "test-classes", self.bridge]
        classpath = f"{jpype.java.lang.System.getProperty('java.class.path')}:{path[1]}"
        arguments = ["-proc:none", "-cp", classpath, "-d", str(self.classes), source]
        if source and self.compiler.run(None, None, None, *arguments):
            return False
        urls = [jpype.java.io.File(str(entry)).toURI().toURL() for entry in path]
        self.loader = jpype.java.net.URLClassLoader(urls)
        # What the mutant before may have left behind.
        jpype.JClass("org.bytedeco.pytorch.GradMode").set_enabled(True)
        driver = self.loader.loadClass("ampparity.bridge.Driver").getConstructors()[0]
        self.driver = driver.newInstance("ampparity.bridge.BundledPort")
        return True

    def passes_junit(self):
        self.driver.answer('{"op": "reset"}')
        platform = jpype.JPackage("org").junit.platform
        select = platform.engine.discovery.DiscoverySelectors.selectClass
        request = platform.launcher.core.LauncherDiscoveryRequestBuilder.request()
        request.selectors(*(select(self.loader.loadClass(name)) for name in OWN_TESTS))
        listener = platform.launcher.listeners.SummaryGeneratingListener()
        platform.launcher.core.LauncherFactory.create().execute(request.build(), listener)
        summary = listener.getSummary()
        return summary.getTestsSucceededCount() > 0 and summary.getTotalFailureCount() == 0

    def answer(self, request):
        if b'"reset"' in request and (order := self.folder / "order").exists():
            text = order.read_text()
            went_well = self.passes_junit() if text == "junit" else self.load(text)
            order.unlink()
            (self.folder / "done").write_text(str(went_well))
        return self.driver.answer(request.decode()).encode() + b"\n"


def main(channel, folder, bridge, *options):
    with java_class("javax.tools.ToolProvider", options) as tools:
        channel.serve(Host(Path(folder), bridge, tools.getSystemJavaCompiler()).answer)
