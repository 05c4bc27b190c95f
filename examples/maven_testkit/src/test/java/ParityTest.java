import ampparity.testkit.Testkit;
import java.util.stream.Stream;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.TestFactory;

class ParityTest {
  @TestFactory
  Stream<DynamicTest> parity() {
    return Testkit.check(new MyPort());
  }
}
