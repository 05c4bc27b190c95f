<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>ampparity</groupId>
  <artifactId>amp-parity</artifactId>
  <version>0.1.0</version>
  <packaging>pom</packaging>
  <name>amp-parity</name>
  <description>Mixed precision for JavaCPP-PyTorch, held to torch bit for bit</description>

  <modules>
    <module>java/amp</module>
    <module>java/training</module>
    <module>java/workloads</module>
    <module>java/bridge</module>
    <module>java/testkit</module>
  </modules>

  <properties>
    <maven.compiler.release>17</maven.compiler.release>
    <project.build.sourceEncoding>UTF-8</project.build.sourceEncoding>
    <javacpp.version>1.5.13</javacpp.version>
    <pytorch.version>2.10.0-${javacpp.version}</pytorch.version>
    <openblas.version>0.3.31-${javacpp.version}</openblas.version>
    <junit.version>5.14.4</junit.version>
    <gson.version>2.13.2</gson.version>
    <!-- The JUnit tests with this tag are slow. -DexcludedGroups= runs them too. -->
    <excludedGroups>long</excludedGroups>
  </properties>

  <dependencies>
    <dependency>
      <groupId>org.bytedeco</groupId>
      <artifactId>pytorch</artifactId>
      <version>${pytorch.version}</version>
    </dependency>
    <!-- The natives of one system only; pytorch-platform would fetch those of all. -->
    <dependency>
      <groupId>org.bytedeco</groupId>
      <artifactId>pytorch</artifactId>
      <version>${pytorch.version}</version>
      <classifier>${javacpp.platform}</classifier>
      <scope>runtime</scope>
    </dependency>
    <dependency>
      <groupId>org.bytedeco</groupId>
      <artifactId>openblas</artifactId>
      <version>${openblas.version}</version>
      <classifier>${javacpp.platform}</classifier>
      <scope>runtime</scope>
    </dependency>
    <dependency>
      <groupId>org.bytedeco</groupId>
      <artifactId>javacpp</artifactId>
      <version>${javacpp.version}</version>
      <classifier>${javacpp.platform}</classifier>
      <scope>runtime</scope>
    </dependency>
    <dependency>
      <groupId>org.junit.jupiter</groupId>
      <artifactId>junit-jupiter</artifactId>
      <version>${junit.version}</version>
      <scope>test</scope>
    </dependency>
    <dependency>
      <groupId>org.assertj</groupId>
      <artifactId>assertj-core</artifactId>
      <version>3.27.7</version>
      <scope>test</scope>
    </dependency>
  </dependencies>

  <build>
    <plugins>
      <plugin>
        <artifactId>maven-resources-plugin</artifactId>
        <version>3.3.1</version>
      </plugin>
      <plugin>
        <artifactId>maven-compiler-plugin</artifactId>
        <version>3.14.1</version>
      </plugin>
      <plugin>
        <artifactId>maven-surefire-plugin</artifactId>
        <version>3.5.4</version>
        <configuration>
          <!-- The tests end before the optimizing compiler would pay off. -->
          <argLine>--enable-native-access=ALL-UNNAMED -XX:TieredStopAtLevel=1 -XX:+UseSerialGC</argLine>
        </configuration>
      </plugin>
      <plugin>
        <artifactId>maven-jar-plugin</artifactId>
        <version>3.4.2</version>
      </plugin>
      <plugin>
        <artifactId>maven-install-plugin</artifactId>
        <version>3.1.4</version>
      </plugin>
      <plugin>
        <artifactId>maven-dependency-plugin</artifactId>
        <version>3.8.1</version>
      </plugin>
      <plugin>
        <artifactId>maven-source-plugin</artifactId>
        <version>3.3.1</version>
        <executions>
          <execution>
            <phase>verify</phase>
            <goals><goal>jar-no-fork</goal></goals>
          </execution>
        </executions>
      </plugin>
      <plugin>
        <artifactId>maven-javadoc-plugin</artifactId>
        <version>3.12.0</version>
        <configuration>
          <doclint>all,-missing</doclint>
        </configuration>
        <executions>
          <execution>
            <phase>verify</phase>
            <goals><goal>jar</goal></goals>
          </execution>
        </executions>
      </plugin>
    </plugins>
  </build>

  <profiles>
    <!-- By a property, so that -Dtorch=2.13 also works in a project that depends on ours. -->
    <profile>
      <id>torch-2.13</id>
      <activation><property><name>torch</name><value>2.13</value></property></activation>
      <properties>
        <javacpp.version>1.5.14</javacpp.version>
        <pytorch.version>2.13.0-${javacpp.version}</pytorch.version>
        <openblas.version>0.3.34-${javacpp.version}</openblas.version>
      </properties>
    </profile>

    <!-- Only if no platform is given: in a dependency, these would win over the command line. -->
    <profile>
      <id>macosx-arm64</id>
      <activation>
        <os><family>mac</family><arch>aarch64</arch></os>
        <property><name>!javacpp.platform</name></property>
      </activation>
      <properties><javacpp.platform>macosx-arm64</javacpp.platform></properties>
    </profile>
    <profile>
      <id>macosx-x86_64</id>
      <activation>
        <os><family>mac</family><arch>x86_64</arch></os>
        <property><name>!javacpp.platform</name></property>
      </activation>
      <properties><javacpp.platform>macosx-x86_64</javacpp.platform></properties>
    </profile>
    <profile>
      <id>windows-x86_64</id>
      <activation>
        <os><family>windows</family><arch>amd64</arch></os>
        <property><name>!javacpp.platform</name></property>
      </activation>
      <properties><javacpp.platform>windows-x86_64</javacpp.platform></properties>
    </profile>
    <!-- Last, since Gradle ignores <os>, activates all four, and keeps the last one's property. -->
    <profile>
      <id>linux-x86_64</id>
      <activation>
        <os><name>linux</name><arch>amd64</arch></os>
        <property><name>!javacpp.platform</name></property>
      </activation>
      <properties><javacpp.platform>linux-x86_64</javacpp.platform></properties>
    </profile>

    <!-- The system must have CUDA 13 with CUPTI and cuFile, cuDNN 9 and NCCL 2. -->
    <profile>
      <id>cuda</id>
      <dependencies>
        <dependency>
          <groupId>org.bytedeco</groupId>
          <artifactId>pytorch</artifactId>
          <version>${pytorch.version}</version>
          <classifier>${javacpp.platform}-gpu</classifier>
          <scope>runtime</scope>
        </dependency>
      </dependencies>
    </profile>

    <!-- JMH is only for amp-parity bench and the soak test. -->
    <profile>
      <id>benchmarks</id>
      <modules><module>java/benchmarks</module></modules>
    </profile>

    <!-- mvn -Plint verify checks; mvn -Plint spotless:apply formats. -->
    <profile>
      <id>lint</id>
      <build>
        <plugins>
          <plugin>
            <groupId>com.diffplug.spotless</groupId>
            <artifactId>spotless-maven-plugin</artifactId>
            <version>3.5.1</version>
            <configuration>
              <java>
                <googleJavaFormat><version>1.28.0</version></googleJavaFormat>
              </java>
            </configuration>
            <executions>
              <execution>
                <phase>validate</phase>
                <goals><goal>check</goal></goals>
              </execution>
            </executions>
          </plugin>
          <plugin>
            <artifactId>maven-compiler-plugin</artifactId>
            <configuration>
              <!-- .mvn/jvm.config opens javac to Error Prone, so that one JVM compiles all. -->
              <failOnWarning>true</failOnWarning>
              <compilerArgs>
                <arg>-XDcompilePolicy=simple</arg>
                <arg>-XDaddTypeAnnotationsToSymbol=true</arg>
                <arg>--should-stop=ifError=FLOW</arg>
                <arg>-Xplugin:ErrorProne -XepExcludedPaths:.*/generated-sources/.*</arg>
              </compilerArgs>
              <annotationProcessorPaths combine.children="append">
                <path>
                  <groupId>com.google.errorprone</groupId>
                  <artifactId>error_prone_core</artifactId>
                  <version>2.42.0</version>
                </path>
              </annotationProcessorPaths>
            </configuration>
          </plugin>
        </plugins>
      </build>
    </profile>
  </profiles>
</project>
