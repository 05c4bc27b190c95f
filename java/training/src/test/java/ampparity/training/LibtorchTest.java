package ampparity.training;

import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

class LibtorchTest {
  @Test
  void aWheelOfAnotherVersionIsRefusedWithTheFlag(@TempDir Path wheel) throws IOException {
    Path folder = Files.createDirectory(wheel.resolve("lib"));
    Files.createFile(folder.resolve(System.mapLibraryName("torch_cpu")));
    Files.writeString(wheel.resolve("version.py"), "__version__ = '2.1.0+cu121'");
    assertThatIllegalArgumentException()
        .isThrownBy(() -> Libtorch.use(folder))
        .withMessageContainingAll("of torch 2.1.0, but the binding is 2.1", "-Dtorch=2.13");
  }
}
