package ampparity.workloads;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HexFormat;

/** Which libtorch the binding runs on. Internal: public only for JPype. */
public final class Natives {
  private Natives() {}

  /** Before anything of libtorch's is touched. */
  public static void use(Path folder) {
    if (!Files.exists(folder.resolve(System.mapLibraryName("torch_cpu")))) {
      throw new IllegalArgumentException(
          folder + " has no libtorch. Give the torch/lib of a torch 2.10.0 wheel.");
    }
    String absolute = folder.toAbsolutePath().toString();
    System.setProperty("java.library.path", absolute);
    System.setProperty("org.bytedeco.javacpp.pathsFirst", "true");
    System.setProperty("org.bytedeco.openblas.load", "none");
    // A cache of its own, since the binding takes whatever libtorch lies beside it there.
    String key = "org.bytedeco.javacpp.cachedir";
    String cache = System.getProperty(key, System.getProperty("user.home") + "/.javacpp/cache");
    String suffix = "-" + HexFormat.of().toHexDigits(absolute.hashCode());
    System.setProperty(key, cache.endsWith(suffix) ? cache : cache + suffix);
  }
}
